"""The same rows in steps of many sizes. Each function returns its results by how they were run."""

import torch

from compiled_lora.ops.experts import expert_routes
from compiled_lora.ops.kernels import attention, experts, lora, quantized
from compiled_lora.ops.layout import SEGMENT_TOKENS, QuantizedRows, Routes, Segment

TOKEN_COUNTS = (2100, 2048, 1536, 1280, 1024, 768, 640, 512, 384, 256, 192, 128, 64, 32, 16, 8, 3)
"""One for each tier of the tables."""


def differences(results):
    """For each way of running that changes a bit of the first's rows, how many numbers."""
    whole, *_ = results.values()
    counts = {
        how: int((own.view(torch.uint8) != whole[0][rows].view(torch.uint8)).sum())
        for how, (own, rows) in results.items()
    }
    return {how: count for how, count in counts.items() if count}


def _by_token_count(run, adapters, rows_per_token=1):
    """`run(count, adapters)` takes the first tokens. Without adapters, the base's rows count."""
    results = {}
    for count in TOKEN_COUNTS:
        own = adapters._replace(spans=adapters.spans[:count])
        is_base = (own.spans[:, 0] == own.spans[:, 1]).repeat_interleave(rows_per_token)
        rows = torch.arange(len(is_base), device=is_base.device)
        results[count, "adapted"] = (run(count, own), rows)
        results[count, "plain"] = (run(count, None)[is_base], rows[is_base])
    return results


def linear_results(case, op):
    def run(count, adapters):
        arguments = (case.x[:count], case.weights, case.biases, adapters)
        if op == "swiglu":
            return lora.swiglu(*arguments)
        return torch.cat(lora.linear(*arguments, op, torch.float32 if op == "gate" else None), 1)

    return _by_token_count(run, case.lora)


def unfused_results(case):
    """For a case of one slice, whose base product is the same for every count."""
    (base,) = lora.base_outputs(case.x, case.weights, case.biases)

    def run(count, adapters):
        y = base[:count].clone()
        if adapters:
            h = case.x.new_empty(count, adapters.width)
            lora.shrink_into(h, case.x[:count], adapters)
            lora.expand_into(y, h, adapters)
        return y

    return _by_token_count(run, case.lora)


def quantized_results(case, op):
    def run(count, adapters):
        arguments = (case.x[:count], _first(case.rows, count), case.weights, case.biases, adapters)
        return torch.cat(getattr(quantized, op)(*arguments), 1)

    return _by_token_count(run, case.lora)


def experts_results(arguments, is_gated=False):
    """`arguments` are those of the kernels' `expert_linear`, dense or quantised."""
    x, *rows, weight, bias, routes, adapters = arguments
    pairs_per_token = len(routes.order) // len(x)
    choices = torch.empty(len(routes.order), dtype=torch.int64)
    choices[routes.order.cpu()] = torch.repeat_interleave(routes.offsets.cpu().diff().long())

    def run(count, adapters):
        own = choices.view(len(x), -1)[:count]
        own_routes = Routes(*(t.to(x.device) for t in expert_routes(own, routes.experts)))
        others = (weight, bias, own_routes, adapters)
        if rows:
            return quantized.expert_linear(x[:count], _first(rows[0], count), *others)
        return experts.expert_linear(x[:count], *others, is_gated=is_gated)

    return _by_token_count(run, adapters, pairs_per_token)


def _first(rows, count):
    return rows and QuantizedRows(rows.codes[:count], rows.scales[:count])


def attention_results(case, num_many=70):
    """For a case of one prompt: that whole, cut up otherwise, and as few and as many decodes."""
    out, q, keys, values, pages, _, _, *others = case.for_kernels()
    length = len(q) - 1

    def run(decoded=(), prefilled=()):
        decodes = [Segment(row, 1, row, 0) for row in decoded]
        prefills = [Segment(part.start, len(part), part.start, 0) for part in prefilled]
        tables = (torch.tensor(each).view(-1, 4).to(pages) for each in (decodes, prefills))
        attention.attend(out.fill_(7), q, keys, values, pages, *tables, *others)
        rows = sorted([*decoded, *(row for part in prefilled for row in part)])
        return out[rows], rows

    def cut(start, size):
        return [range(at, min(at + size, length)) for at in range(start, length, size)]

    spread = range(length - 1, 0, -(length // num_many))
    return {
        "whole": run(prefilled=cut(0, SEGMENT_TOKENS)),
        "in other chunks": run(decoded=[0, 5], prefilled=cut(length // 3, 101)),
        "many decodes": run(decoded=spread),
        **{f"few decodes {n}": run(decoded=spread[n :: num_many // 2]) for n in range(5)},
    }
