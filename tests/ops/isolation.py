"""Checks that NaN or infinity spoils the rows that it belongs to, and changes no other.

Each takes the function to check, so that it serves the ops and the interpreted kernels alike.
"""

import torch

from compiled_lora.ops.layout import TILE_RANK, NormWeight, TileColumn
from tests.ops.cases import assert_close, attention_case, norm_weight, to_e4m3

POISONS = [torch.nan, torch.inf]
PLACES = ["row", "scale", "A", "B", "GAIN", "BIAS"]


def assert_only_spoils(rows, before, after):
    """`rows` is a mask over the first axis of the results."""
    assert 0 < rows.sum() < len(rows)
    assert not after[rows].isfinite().flatten(1).all(1).any()
    assert torch.equal(after[~rows], before[~rows])


def poison_last_adapter(place, poison, lora):
    """Spoil the last adapter in each slice, and return the mask of the rows that use it."""
    first_tile = lora.spans[:, 0].max()
    if place == "scale":
        lora.scales[first_tile] = poison
    for table in lora.tile_tables if place != "scale" else ():
        start = table[first_tile, TileColumn[place]]
        assert start >= 0
        # B must be finite, so the worst that it can do is to overflow at a large scale.
        worst = torch.finfo(lora.b.dtype).max if place == "B" else poison
        lora.b.view(-1)[start : start + TILE_RANK] = worst
    return lora.spans[:, 1] > first_tile


def check_linear(run, case, place, poison):
    """`run` takes a `LinearCase`, and returns a list of outputs."""
    case.scales.mul_(500 if place == "B" else 1)
    before = run(case)
    if place == "row":
        rows = torch.arange(len(case.x), device=case.x.device) % 3 == 1
        case.x[rows] = poison
    else:
        rows = poison_last_adapter(place, poison, case.lora)
    for clean, poisoned in zip(before, run(case), strict=True):
        assert_only_spoils(rows, clean, poisoned)


def check_experts(run, case, place, poison):
    """`run` takes an `ExpertsCase`. An adapter is spoilt in expert 0 only."""
    x, _, _, routes, lora = case.for_kernels()
    lora.scales.mul_(500 if place == "B" else 1)
    before = run(case)
    pairs = torch.arange(len(before), device=x.device)
    tokens = pairs // (len(pairs) // len(x))
    if place == "row":
        x[1::3] = poison
        rows = tokens % 3 == 1
    else:
        rows = poison_last_adapter(place, poison, lora)[tokens]
        if place != "scale":
            rows &= torch.isin(pairs, routes.order[: routes.offsets[1]])
    assert_only_spoils(rows, before, run(case))


def check_top_k(top_k, poison, **options):
    scores = torch.randn(9, 11, **options)
    before = top_k(scores, 3, True)
    rows = torch.arange(9, device=scores.device) % 3 == 1
    scores[rows] = poison
    weights, choices = top_k(scores, 3, True)
    assert_only_spoils(rows, before[0], weights)
    assert torch.equal(choices[~rows], before[1][~rows])
    # An expert that does not exist would leave a hole in every row's routes.
    assert all(len({*range(11)} & {*own}) == 3 for own in choices.tolist())


def check_norm(run, poison, **options):
    terms = list(torch.randn(2, 9, 72, **options))
    weight, _ = norm_weight(9, 72, **options)
    before, _ = run(terms, weight, 0.1, 0.0)
    terms[1][1] = poison
    weight.overrides.pool.fill_(poison)
    rows = weight.overrides.norm_tiles == 2
    rows[1] = True
    assert_only_spoils(rows, before, run(terms, weight, 0.1, 0.0)[0])


def check_rotary(run, poison, **options):
    q, k, v = torch.randn(3, 1, 9, 3, 24, **options)
    cos, sin = torch.randn(2, 1, 9, 24, **options)
    weight = NormWeight(torch.randn(24, **options))
    slots = torch.randperm(9, device=q.device).int()

    def results():
        keys, values = torch.zeros(2, 9, 3, 24, **options)
        out = run(q, k, v, cos, sin, keys, values, slots, weight, weight, 0.1, 0.0)
        return out, keys[slots], values[slots]

    before = results()
    rows = torch.arange(9, device=q.device) % 3 == 1
    for x in (q, k, v):
        x[0, rows] = poison
    for clean, poisoned in zip(before, results(), strict=True):
        assert_only_spoils(rows, clean, poisoned)


def check_attention(kernels, place, poison, **options):
    """One token of a prompt and one decode are spoilt, among requests like them."""
    case = attention_case([(30, 50), (30, 50), (90, 1), (70, 1)], **options)
    _, q, keys, values = case.arguments[:4]
    rows = torch.zeros(len(case.expected), dtype=torch.bool, device=q.device)
    spoilt = [40, 100]
    rows[spoilt] = True
    if place == "query":
        q[spoilt] = poison
    else:
        stored = to_e4m3(q.new_tensor(poison), 1.0) if keys.dtype == torch.uint8 else poison
        (keys if place == "key" else values)[case.slots[spoilt]] = stored
        rows[40:50] = True  # the rest of its prompt sees it
    out = case.run(kernels)[:-1]
    assert not out[rows].isfinite().flatten(1).all(1).any()
    assert_close(out[~rows], case.expected[~rows])
