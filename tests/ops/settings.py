"""Launches every kernel, with each setting in a card's tables, on ragged problems."""

from unittest import mock

import torch
import torch.nn.functional as F

from compiled_lora.ops.invariance import batch_invariant
from compiled_lora.ops.kernels import attention, experts, lora, norm, rotary, routing, tuning
from compiled_lora.ops.kernels.linear import launch_linear
from compiled_lora.ops.kernels.operands import LoRAOperands
from compiled_lora.ops.kernels.quantize_kv import quantize_kv
from compiled_lora.ops.kernels.shrink import shrink
from compiled_lora.ops.layout import TileColumn
from tests.ops.cases import (
    MANY_TILES,
    attention_case,
    experts_case,
    fp8_rotary_results,
    linear_case,
    mixture_norm_results,
    norm_results,
    quantize_kv_results,
    rotary_results,
)
from tests.ops.recurrent_cases import OPS, recurrent_case


def distinct(card, dtype, op):
    """Rows that between them hold each setting of a table."""
    rows = []
    seen = set()
    for row in (*tuning.table(card, dtype, op), *tuning.UNTUNED[op]):
        settings = {("plain", row.plain), ("adapted", row.adapted), row.shrink}
        if not seen >= settings:
            rows.append(row)
            seen |= settings
    return rows


def sorted_by_expert(choices, experts):
    counts = choices.flatten().bincount(minlength=experts)
    return choices.flatten().argsort(stable=True), F.pad(counts.cumsum(0), (1, 0))


def launch_fp8_kv_cache(**options):
    """Its two writers, and attention with the plainest and with the widest heads."""
    results = quantize_kv_results(quantize_kv, **options)
    results += fp8_rotary_results(rotary.rotate_and_cache, 37, 18, 9, 96, **options)
    features = {"window": 70, "softcap": 1.5, "sinks": True, "value_dim": 256}
    for case in (
        attention_case([(100, 131), (700, 1)], 8, 2, 128, fp8=True, **options),
        attention_case([(100, 131)], 2, 1, 512, fp8=True, **features, **options),
    ):
        results.append((case.run(attention.attend)[:-1], case.expected))
    return results


def launch_each_setting(card, dtype, device, tokens=37):
    """Returns (actual, expected) pairs. With tensors on the CPU, it can only build the kernels."""
    options = {"dtype": dtype, "device": device}
    results = []
    # A build for plain linears differs by one branch, so only a real card makes those too.
    variants = (True, False) if device == "cuda" else (True,)

    case = linear_case(tokens, 4112, (400, 400, 208), MANY_TILES, ordered=False, **options)
    x, weights, biases = case.arguments[:3]
    plain = [
        F.linear(x.double(), w.double(), b.double()) for w, b in zip(weights, biases, strict=True)
    ]
    for op, count in (("linear", 3), ("gate", 1), ("swiglu", 2)):
        arguments = (x, weights[:count], biases[:count])
        own = case.lora._replace(tile_tables=case.tile_tables[:count])
        for row, adapted in ((r, a) for r in distinct(card, dtype, op) for a in variants):
            expected = (case.expected if adapted else plain)[:count]
            with mock.patch.object(lora, "choose_settings", return_value=row):
                if device == "cpu" and not row.adapted.fused:  # its side stream needs a card
                    operands = LoRAOperands.of(own, x.new_empty(count, tokens, own.width))
                    shrink(card, row.shrink, x, operands)
                    ys = [y.to(dtype) for y in expected]
                    launch_linear(card, row.adapted, ys, lora=operands)
                elif op == "swiglu":
                    y = lora.swiglu(*arguments, own if adapted else None)
                    results.append((y, F.silu(expected[0]) * expected[1]))
                else:
                    out_dtype = torch.float32 if op == "gate" else None
                    ys = lora.linear(
                        *arguments, own if adapted else None, op, out_dtype, reads_ahead=True
                    )
                    results += zip(ys, expected, strict=True)
    # The public op's tables have no columns for vectors.
    bare = linear_case(tokens, 256, (64,), vectors=False, **options)
    fused = tuning.LinearConfig(fused=True)
    row = tuning.Tuning(0, 0, fused, fused, tuning.ShrinkConfig())
    with mock.patch.object(lora, "choose_settings", return_value=row):
        own = bare.lora._replace(tile_tables=[bare.tile_tables[0][:, : TileColumn.GAIN]])
        results += zip(lora.linear(*bare.arguments[:3], own), bare.expected, strict=True)
    gate, up = plain[0].to(dtype), plain[1].to(dtype)
    results.append((lora.activate(card, gate, up), F.silu(plain[0]) * plain[1]))

    case = experts_case(tokens, inputs=272, outputs=(144, 144), ranks=MANY_TILES, **options)
    for row in distinct(card, dtype, "experts"):
        with mock.patch.object(tuning, "table", return_value=[row]):
            results.append((experts.expert_linear(*case.for_kernels()), case.expected))
            if device == "cuda":
                results.append(
                    (
                        experts.expert_linear(*case.for_kernels(), is_gated=True, reads_ahead=True),
                        case.swiglu,
                    )
                )
    scores = torch.rand(tokens, 11, device=device).argsort() / 4  # exact in any dtype, with no ties
    chosen = routing.top_k(scores.to(dtype), 3, softmax=True)
    results += zip(chosen, scores.double().softmax(-1).topk(3), strict=True)
    results += mixture_norm_results(norm.add_rms_norm, tokens, 2880, **options)
    for more in (False, True):
        results += norm_results(norm.add_rms_norm, tokens, 2880, more, **options)
        results += rotary_results(rotary.rotate_and_cache, tokens, 18, 9, 96, more, **options)
    for count in (20, 1500):
        choices = torch.randint(11, (count, 3), device=device)
        results += zip(routing.routes(choices, 11), sorted_by_expert(choices, 11), strict=True)
    _, routes = routing.route_top_k(scores[:7].to(dtype), 3, softmax=True, normalizes=True)
    results += zip(routes, sorted_by_expert(scores[:7].topk(3).indices, 11), strict=True)

    # One decode's context is split and merged, and those of many are not.
    many_decodes = [(3 * i // 2, 1) for i in range(140)]
    for requests, features in (
        ([(100, 131), (700, 1)], {}),
        (
            [(100, 131), *many_decodes],
            {"window": 70, "softcap": 1.5, "sinks": True, "value_dim": 64},
        ),
    ):
        case = attention_case(requests, 8, 2, 128, **features, **options)
        results.append((case.run(attention.attend)[:-1], case.expected))
    if dtype.itemsize == 2:
        if card.architecture.startswith("sm_"):
            case = attention_case([(600, 131), (1700, 1)], 8, 2, 128, sinks=True, **options)
            with batch_invariant():
                results.append((case.run(attention.attend)[:-1], case.expected))
        for dim, features in ((256, {"two_way": (9, 120)}), (512, {})):
            case = attention_case([(100, 131)], 2, 1, dim, **features, **options)
            results.append((case.run(attention.attend)[:-1], case.expected))
        results += launch_fp8_kv_cache(**options)
    # Float32 builds slowly, so it has narrow heads.
    sizes = {"key_dim": 128, "value_dim": 128} if dtype.itemsize == 2 else {}
    for op in OPS:
        case = recurrent_case(op, **sizes, **options)
        case.launch_kernels()
        results += case.results()
    return results
