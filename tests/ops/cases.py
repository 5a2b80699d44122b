"""Random problems for the ops, with float64 answers worked out from dense weights."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from compiled_lora.ops.attention import paged_attention
from compiled_lora.ops.experts import expert_routes
from compiled_lora.ops.layout import (
    PAGE_SIZE,
    SEGMENT_TOKENS,
    TILE_RANK,
    LoRA,
    NormOverrides,
    NormWeight,
    Routes,
    Segment,
    Softmax,
    TileColumn,
    tile_count,
)

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
KV_SCALES = (0.004, 0.03)
"""For an FP8 cache. A key of unit variance saturates now and then."""


def assert_close(actual, expected, dtype=None):
    """Compare by each row's relative error, so that one wrong row cannot hide among many."""
    if not expected.is_floating_point():
        assert torch.equal(actual.to(expected), expected)
        return
    difference = (actual.to(expected) - expected).flatten(1).norm(dim=1)
    error = (difference / expected.flatten(1).norm(dim=1)).max().item()
    assert error < TOLERANCE[dtype or actual.dtype], error


@dataclass
class LinearCase:
    """The arguments of a fused linear, and each slice's expected output."""

    x: torch.Tensor
    weights: list
    biases: list
    tile_tables: list
    pool: torch.Tensor
    spans: torch.Tensor
    scales: torch.Tensor
    expected: list

    @property
    def arguments(self):
        lora = (self.tile_tables, self.pool, self.pool, self.spans, self.scales)
        return (self.x, self.weights, self.biases, *lora)

    @property
    def lora(self):
        return LoRA(self.tile_tables, self.pool, self.pool, self.spans, self.scales)

    @property
    def swiglu(self):
        return F.silu(self.expected[0]) * self.expected[1]


MANY_TILES = (470, 70, 40)
"""Ranks whose tiles the kernels read in two lookups. The second adapter straddles them."""


def linear_case(
    tokens, inputs=80, outputs=(72, 24, 40), ranks=(16, 5, 40), *,
    dtype=torch.float32, device="cpu", bias=True, ordered=True, vectors=True,
):  # fmt: skip
    """Rows cycle through no adapter and one adapter of each rank.

    Adapter 1 skips slice 1. With `vectors`, adapter 0 has a bias, and adapter 2 a gain too.
    """
    torch.manual_seed(tokens)

    def random(*shape, scale=1.0):
        return (torch.randn(*shape, device=device) * scale).to(dtype)

    owner = (torch.arange(tokens, device=device) + 1) % (len(ranks) + 1) - 1
    owner = owner.sort().values if ordered else owner
    ends = torch.tensor([0, *map(tile_count, ranks)], device=device).cumsum(0)
    spans = torch.stack([ends[owner.clamp(min=0)], ends[owner + 1]], 1).int()
    factors = [0.5 + adapter % 3 for adapter in range(len(ranks))]
    scales = [f for f, rank in zip(factors, ranks, strict=True) for _ in range(tile_count(rank))]

    x = random(tokens, inputs)
    weights = [random(size, inputs, scale=inputs**-0.5) for size in outputs]
    biases = [random(size) for size in outputs] if bias else []
    table = torch.full((len(scales), len(outputs), len(TileColumn)), -1)
    # NaN around the tiles shows any read that strays from them.
    gap = torch.full((TILE_RANK,), torch.nan, dtype=dtype, device=device)
    pool = [gap]
    used = len(gap)
    expected = []
    vector_columns = (
        {0: [TileColumn.BIAS], 2: [TileColumn.GAIN, TileColumn.BIAS]} if vectors else {}
    )
    for part, size in enumerate(outputs):
        y = F.linear(x.double(), weights[part].double(), biases[part].double() if bias else None)
        for adapter, rank in enumerate(ranks):
            if (adapter, part) == (1, 1):
                continue
            a, b = random(rank, inputs, scale=inputs**-0.5), random(size, rank, scale=rank**-0.5)
            rows = owner == adapter
            y[rows] += factors[adapter] * x[rows].double() @ a.double().T @ b.double().T
            padding = -rank % TILE_RANK
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
            for j, pair in enumerate(zip(a.split(TILE_RANK), b.split(TILE_RANK, 1), strict=True)):
                for column, tile in zip((TileColumn.A, TileColumn.B), pair, strict=True):
                    table[int(ends[adapter]) + j, part, column] = used
                    pool += [tile.flatten(), gap]
                    used += tile.numel() + len(gap)
            for column in vector_columns.get(adapter, []):
                vector = random(size, scale=0.1)
                times = y[rows] if column == TileColumn.GAIN else 1
                y[rows] += factors[adapter] * vector.double() * times
                table[int(ends[adapter]), part, column] = used
                pool += [F.pad(vector, (0, -size % TILE_RANK), value=torch.nan), gap]
                used += len(pool[-2]) + len(gap)
        expected.append(y)
    return LinearCase(
        x, weights, biases, list(table.to(device).unbind(1)), torch.cat(pool).view(-1, TILE_RANK),
        spans, torch.tensor(scales, device=device), expected,
    )  # fmt: skip


@dataclass
class ExpertsCase:
    """The arguments of `expert_linear`, and its expected output."""

    arguments: tuple
    expected: torch.Tensor

    @property
    def swiglu(self):
        gate, up = self.expected.chunk(2, dim=1)
        return F.silu(gate) * up

    def for_kernels(self):
        x, weight, bias, order, offsets, tile_tables, *shared = self.arguments
        return x, weight, bias, Routes(order, offsets), LoRA.if_active(tile_tables, *shared)


def experts_case(
    tokens, experts=5, k=2, inputs=80, outputs=(40, 40), ranks=(3, 19), *,
    shares_rows=True, dtype=torch.float32, device="cpu",
):  # fmt: skip
    """Tokens cycle through no adapter and one of each rank. Nobody takes expert 1."""
    torch.manual_seed(tokens)

    def random(*shape, scale=1.0):
        return (torch.randn(*shape, device=device) * scale).to(dtype)

    scores = torch.rand(tokens, experts, device=device)
    scores[:, 1] = -1
    choices = scores.topk(k).indices
    owner = (torch.arange(tokens, device=device) + 1) % (len(ranks) + 1) - 1
    ends = torch.tensor([0, *map(tile_count, ranks)], device=device).cumsum(0)
    spans = torch.stack([ends[owner.clamp(min=0)], ends[owner + 1]], 1).int()
    x = random(tokens if shares_rows else tokens * k, inputs)
    weight = random(experts, sum(outputs), inputs, scale=inputs**-0.5)
    bias = random(experts, sum(outputs))
    # Adapter -1, the last of these, is none.
    weights, biases = (t.double().repeat(len(ranks) + 1, *[1] * t.dim()) for t in (weight, bias))
    table = torch.full((int(ends[-1]), len(outputs), len(TileColumn)), -1)
    pool = [random(16)]
    size = outputs[0]

    def store(tile, part, column, values):
        table[tile, part, column] = sum(map(len, pool))
        pool.append(F.pad(values.flatten(), (0, -values.numel() % 16 + 16), value=torch.nan))

    for (adapter, rank), part in itertools.product(enumerate(ranks), range(len(outputs))):
        a = random(experts, rank, inputs, scale=inputs**-0.5)
        b, own = random(experts, size, rank, scale=rank**-0.5), random(experts, size)
        weights[adapter, :, part * size : (part + 1) * size] += 0.5 * b.double() @ a.double()
        biases[adapter, :, part * size : (part + 1) * size] += 0.5 * own.double()
        store(ends[adapter], part, TileColumn.BIAS, own)
        a, b = F.pad(a, (0, 0, 0, -rank % 16)), F.pad(b, (0, -rank % 16))
        for j in range(tile_count(rank)):
            store(ends[adapter] + j, part, TileColumn.A, a.split(16, 1)[j])
            store(ends[adapter] + j, part, TileColumn.B, b.split(16, 2)[j])

    rows = x.double().repeat_interleave(k if shares_rows else 1, 0)
    expected = rows.new_empty(tokens * k, sum(outputs))
    for adapter, expert in itertools.product(range(-1, len(ranks)), range(experts)):
        own = ((owner[:, None] == adapter) & (choices == expert)).flatten()
        expected[own] = F.linear(rows[own], weights[adapter, expert], biases[adapter, expert])
    pool = torch.cat(pool).view(-1, TILE_RANK)
    scales = torch.full((len(table),), 0.5, device=device)
    lora = (list(table.to(device).unbind(1)), pool, pool, spans, scales)
    # Routed on the host, so that the case is whole even where kernels are only built.
    routes = [tensor.to(device) for tensor in expert_routes(choices.cpu(), experts)]
    return ExpertsCase((x, weight, bias, *routes, *lora), expected)


def norm_weight(tokens, width, **options):
    """A `NormWeight`, and each row's weight. Rows have no tile, a tile without one, or one."""
    weight, pool = torch.randn(width, **options), torch.randn(16 + width, 16, **options)
    tile_table = torch.full((2, 3, len(TileColumn)), -1, device=pool.device)[:, 1]
    tile_table[1, TileColumn.GAIN] = 32
    norm_tiles = (torch.arange(tokens, device=pool.device).int() + 2) % 3
    rows = torch.where(norm_tiles[:, None] == 2, pool.flatten()[32 : 32 + width], weight)
    return NormWeight(weight, NormOverrides(tile_table, pool, norm_tiles)), rows.double()


def norm_results(run, tokens, width, summed, **options):
    terms = list(torch.randn(1 + summed, 1, tokens, width, **options))
    weight, rows = norm_weight(tokens, width, **options)
    x = sum(term.double() for term in terms)
    expected = [F.rms_norm(x, [width], eps=0.1) * (rows + 1), x][: len(terms)]
    outputs = run(terms, weight, 0.1, 1.0)
    return [(actual[0], exact[0]) for actual, exact in zip(outputs, expected, strict=True)]


def mixture_norm_results(run, tokens, width, **options):
    """The second term is three rows for each token, with their weights."""
    residual, pairs = (
        torch.randn(1, tokens, width, **options),
        torch.randn(tokens, 3, width, **options),
    )
    mixture = torch.rand(tokens, 3, device=pairs.device)
    weight, rows = norm_weight(tokens, width, **options)
    x = residual[0].double() + torch.einsum("tkh,tk->th", pairs.double(), mixture.double())
    y, total = run([residual, pairs], weight, 0.1, 0.0, mixture=mixture)
    return [(y[0], F.rms_norm(x, [width], eps=0.1) * rows), (total[0], x)]


def to_e4m3(x, scale):
    """The bytes that an FP8 cache holds for x."""
    scaled = x.float() / torch.tensor(scale, device=x.device)
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes, scale=1.0):
    return codes.view(torch.float8_e4m3fn).double() * scale


def without_signed_nan(codes):
    """e4m3 has two NaNs, and either will do."""
    return torch.where(codes == 0xFF, 0x7F, codes)


def quantize_kv_results(run, dtype, device="cpu"):
    """Every bfloat16 or float16 there is, so each tie, subnormal and infinity, as bytes."""
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    numbers = patterns.view(dtype if dtype.itemsize == 2 else torch.float16).to(dtype)
    k, v = numbers.view(32, 2, 1024), numbers.view(32, 2, 1024)[..., :1000].contiguous()
    scales = (1.0, 0.3)
    actual = run(k, v, torch.tensor(scales, device=device))
    expected = map(to_e4m3, (k, v), scales)
    return [tuple(map(without_signed_nan, pair)) for pair in zip(actual, expected, strict=True)]


def fp8_rotary_results(run, tokens, heads, kv_heads, dim, **options):
    """Small integers rotate exactly, so the cache's bytes are known. Some keys saturate."""
    q, k, v = (
        torch.randint(-9, 10, (1, tokens, n, dim), **options) for n in (heads, kv_heads, kv_heads)
    )
    cos, sin = torch.randint(-9, 10, (2, 1, tokens, dim), **options)
    keys, values = q.new_zeros(2, tokens + 3, kv_heads, dim, dtype=torch.uint8)
    slots = torch.randperm(tokens + 3, device=q.device).int()[:tokens]
    rotated_q, rotated_k = (rotate(x[0].double(), cos, sin) for x in (q, k))
    scales = (0.15, 0.7)
    kv_scales = torch.tensor(scales, device=q.device)
    out = run(q, k, v, cos, sin, keys, values, slots, None, None, 0.1, 0.0, kv_scales)
    negative_zero = 0x80
    cached, expected = (
        codes.masked_fill(codes == negative_zero, 0)
        for codes in (keys[slots], to_e4m3(rotated_k, scales[0]))
    )
    return [(out, rotated_q), (cached, expected), (values[slots], to_e4m3(v[0], scales[1]))]


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[0, :, None] + torch.cat([-high, low], -1) * sin[0, :, None]


def rotary_results(run, tokens, heads, kv_heads, dim, normed, **options):
    q, k, v = (torch.randn(1, tokens, n, dim, **options) for n in (heads, kv_heads, kv_heads))
    cos, sin = torch.randn(2, 1, tokens, dim, **options)
    keys, values = torch.zeros(2, tokens + 3, kv_heads, dim, **options)
    slots = torch.randperm(tokens + 3, device=q.device).int()[:tokens]
    weights, expected = [], []
    for x in (q[0].double(), k[0].double()):
        weight, rows = norm_weight(tokens, dim, **options)
        x = F.rms_norm(x, [dim], eps=0.1) * rows[:, None] if normed else x
        expected.append(rotate(x, cos, sin))
        weights.append(weight if normed else None)
    out = run(q, k, v, cos, sin, keys, values, slots, *weights, 0.1, 0.0)
    return [(out, expected[0]), (keys[slots], expected[1]), (values[slots], v[0].double())]


@dataclass
class AttentionCase:
    """The arguments of `paged_attention`, and what it should write to all rows but the last."""

    arguments: tuple
    expected: torch.Tensor
    slots: torch.Tensor
    """Where each row's own key and value are."""

    def for_kernels(self):
        return (*self.arguments[:7], Softmax(*self.arguments[7:11]), *self.arguments[11:])

    def move_scale_to_queries(self, factor):
        """The same problem, with larger queries and a smaller scale for the FP8 keys."""
        _, q, *_, kv_scales = self.arguments
        q *= factor
        kv_scales[0] /= factor

    def run(self, kernels=None):
        kernels(*self.for_kernels()) if kernels else paged_attention(*self.arguments)
        return self.arguments[0]

    def check(self, kernels=None):
        out = self.run(kernels)
        assert_close(out[:-1], self.expected)
        assert (out[-1] == 7).all(), "a padding row was written"


def attention_case(
    requests, heads=6, kv_heads=2, dim=24, window=0, *,
    value_dim=None, softcap=0.0, sinks=False, fp8=False, two_way=None,
    dtype=torch.float32, device="cpu",
):  # fmt: skip
    """`requests` holds (cached tokens, new tokens). Pages are shuffled.

    NaN is in every slot that no row sees: in page 0, past a request's end and behind its window.
    With `value_dim`, keys and values share a bank, and belong to the last of three layer groups.
    `two_way` is a range of each request's new tokens that see one another, as far as it has them.
    """
    torch.manual_seed(0)
    counts = [-(-(cached + new) // PAGE_SIZE) for cached, new in requests]
    pages = F.pad(torch.randperm(sum(counts), device=device) + 1, (0, 1))
    dims = [dim, value_dim or dim]
    shape = (len(pages) * PAGE_SIZE, kv_heads * sum(dims))
    bank = torch.full(shape, torch.nan, dtype=dtype, device=device)
    bank = to_e4m3(bank, 1.0) if fp8 else bank
    parts = bank.split([kv_heads * size for size in dims], 1)
    keys, values = (
        t.unflatten(1, (kv_heads, -1)) if value_dim else t.reshape(len(t), kv_heads, -1).clone()
        for t in parts
    )
    q = torch.randn(sum(new for _, new in requests) + 1, heads, dim, device=device).to(dtype)
    sinks = (torch.randn(heads, device=device) + 3).to(dtype) if sinks else None
    decodes = [Segment(0, 0, 0, 0)]  # padding
    prefills = []
    spans = []
    expected = []
    own_slots = []
    row = first_page = 0
    for (cached, new), count in zip(requests, counts, strict=True):
        context = torch.arange(cached + new, device=device)
        slots = pages[first_page + context // PAGE_SIZE] * PAGE_SIZE + context % PAGE_SIZE
        k, v = (torch.randn(len(context), kv_heads, n, device=device).to(dtype) for n in dims)
        seen = context > cached - (window or len(context))
        k, v = map(to_e4m3, (k, v), KV_SCALES) if fp8 else (k, v)
        keys[slots[seen]], values[slots[seen]] = k[seen], v[seen]
        k, v = map(from_e4m3, (k, v), KV_SCALES) if fp8 else (k, v)
        own_slots.append(slots[cached:])
        k, v = (t.double().repeat_interleave(heads // kv_heads, 1) for t in (k, v))
        scores = torch.einsum("thd,nhd->htn", q[row : row + new].double(), k) * dim**-0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        distance = context[cached:, None] - context
        is_later = distance < 0
        if span := range(new)[slice(*two_way or (0,))]:
            is_later[span.start : span.stop, : cached + span.stop] = False
            spans.append(Segment(row + span.start, len(span), cached + span.start, first_page))
        scores = scores.masked_fill(is_later | (distance >= (window or 1e9)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, new, 1)], -1)
        expected.append(torch.einsum("htn,nhd->thd", scores.softmax(-1)[..., : len(v)], v))
        for done in range(0, new, SEGMENT_TOKENS):
            segment = Segment(
                row + done, min(new - done, SEGMENT_TOKENS), cached + done, first_page
            )
            (decodes if new == 1 else prefills).append(segment)
        row += new
        first_page += count
    tables = [
        torch.tensor(s, dtype=torch.int32).view(-1, 4).to(device) for s in (decodes, prefills)
    ]
    softmax = (dim**-0.5, window, softcap, sinks)
    group = 2 if value_dim else 0
    out = q.new_full((len(q), heads, dims[1]), 7)
    arguments = (
        out,
        q,
        keys,
        values,
        F.pad(pages.int()[:, None], (group, 0)),
        *tables,
        *softmax,
        group,
        torch.tensor(KV_SCALES, device=device) if fp8 else None,
    )
    if two_way:
        arguments += (torch.tensor(spans, dtype=torch.int32, device=device),)
    return AttentionCase(arguments, torch.cat(expected), torch.cat(own_slots))
