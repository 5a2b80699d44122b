"""Paged attention: one online-softmax kernel for prefill and decode, and a merge for split KV."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import PAGE_SIZE, SEGMENT_TOKENS, Softmax
from . import gpu as gpus

_MAX_SPLITS = 32
_LOG2_E = tl.constexpr(math.log2(math.e))
"""Scores are kept times this, for exp2."""


@triton.jit
def _visit_pages(
    state: tl.tuple,
    query: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold blocks begin..end of the context into the running softmax."""
    total, peak, mass = state
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, query.shape[1])
    offsets = n[:, None] * SLOT_STRIDE + d[None, :]
    for block in range(begin, end):
        first = block * BLOCK_N
        slot = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + first % PAGE
        present = (d < DIM)[None, :]
        if MASKED:
            # An unwritten slot may hold NaN, which a zero weight would not hide.
            present = present & (first + n < length)[:, None]
        key = tl.load(keys + slot * SLOT_STRIDE + offsets, present, 0.0)
        scores = tl.dot(query, key.T, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        if MASKED:
            distance = positions[:, None] - (first + n)[None, :]
            visible = distance >= 0
            if WINDOW:
                visible = visible & (distance < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value = tl.load(values + slot * SLOT_STRIDE + offsets, present, 0.0)
        total *= decay[:, None]
        total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    return total, peak, mass


@triton.jit(do_not_specialize=["follows_prefill"])
def attention_kernel(
    out: tl.tensor,
    log_masses: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    follows_prefill: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    DECODE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (heads x spans, parts).

    In prefill, a program's rows are tokens of one query head, and parts divide the span's tokens.
    In decode, its rows are the query heads that share one KV head, and parts divide the context;
    with `log_masses`, each part writes a partial result for `merge_kernel`.

    A decode that `follows_prefill` runs beside it, since that one has waited for the same inputs
    and writes other rows. It waits at its end, so that its own end stands for both.
    """
    if DEPENDENT:
        if follows_prefill == 0:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = KV_HEADS if DECODE else HEADS
    # A request's later spans see more tokens, so they start first.
    span = (tl.num_programs(0) - 1 - tl.program_id(0)) // WIDTH
    column, part, parts = tl.program_id(0) % WIDTH, tl.program_id(1), tl.num_programs(1)
    row, tokens = tl.load(spans + 4 * span), tl.load(spans + 4 * span + 1)
    position, first_page = tl.load(spans + 4 * span + 2), tl.load(spans + 4 * span + 3)
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    if DECODE:
        skipped, kv_head = 0, column
        token, head, valid = m * 0, column * GROUP + m, m < GROUP
        length = position + 1
    else:
        skipped, kv_head = part * BLOCK_M, column // GROUP
        token, head, valid = skipped + m, m * 0 + column, skipped + m < tokens
        length = position + tl.minimum(tokens, skipped + BLOCK_M)
    if skipped >= tokens:
        if DEPENDENT:
            tl.extra.cuda.gdc_wait()
        return

    cells = (row + token).to(tl.int64) * HEADS + head
    present = valid[:, None] & (d < DIM)[None, :]
    query = tl.load(q + cells[:, None] * DIM + d[None, :], present, 0.0)
    # A finite floor keeps exp2(peak - new_peak) a number while a row has seen nothing.
    peak, mass = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        counts = valid & (part == 0) if DECODE else valid
        sink = tl.load(sinks + head, counts, 0.0).to(tl.float32) * _LOG2_E
        peak, mass = tl.where(counts, sink, peak), counts.to(tl.float32)
    state = (tl.zeros((BLOCK_M, BLOCK_D), tl.float32), peak, mass)
    keys, values, pages = keys + kv_head * DIM, values + kv_head * DIM, pages + first_page
    begin, end = 0, tl.cdiv(length, BLOCK_N)
    if WINDOW:
        begin = tl.maximum(position + skipped - WINDOW + 1, 0) // BLOCK_N
    if DECODE:
        each = tl.cdiv(end - begin, parts)
        begin += part * each
        end = tl.minimum(end, begin + each)
    elif not WINDOW:
        begin = (position + skipped) // BLOCK_N
        state = _visit_pages(
            state, query, position + token, keys, values, pages, 0, begin, length, scale,
            KV_HEADS * DIM, DIM, PAGE, BLOCK_N, WINDOW, SOFTCAP, False,
        )  # fmt: skip
    total, peak, mass = _visit_pages(
        state, query, position + token, keys, values, pages, begin, end, length, scale,
        KV_HEADS * DIM, DIM, PAGE, BLOCK_N, WINDOW, SOFTCAP, True,
    )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    if log_masses is not None:
        cells = (span * HEADS + head) * parts + part
        tl.store(log_masses + cells, peak + tl.log2(mass), valid)
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + cells[:, None] * DIM + d[None, :], result, present)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()


@triton.jit(do_not_specialize=["parts"])
def merge_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    spans: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Average the parts of one (span, head), each weighted by its softmax mass."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    span, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(spans + 4 * span + 1) > 0:
        p, d = tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_D)
        cells = (span * heads + head) * parts + p
        log_mass = tl.load(log_masses + cells, p < parts, float("-inf"))
        present = (p < parts)[:, None] & (d < DIM)[None, :]
        partial = tl.load(partials + cells[:, None] * DIM + d[None, :], present, 0.0)
        weights = tl.exp2(log_mass - tl.max(log_mass))
        result = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
        cell = tl.load(spans + 4 * span).to(tl.int64) * heads + head
        tl.store(out + cell * DIM + d, result.to(out.dtype.element_ty), d < DIM)


def _fit(gpu: gpus.Gpu, row_bytes: int, rows: int) -> dict[str, int]:
    """The largest blocks and deepest pipeline, up to the tuned ones, that shared memory holds."""
    for block_m, block_n, stages in (
        (rows, 64, 3),
        (rows, 64, 2),
        (min(rows, 64), 32, 2),
        (min(rows, 32), 16, 1),
    ):
        if (2 * block_m + 2 * block_n * stages) * row_bytes <= gpu.shared_memory:
            break
    warps = 8 if block_m > 64 else 4
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_stages": stages, "num_warps": warps}


def attend(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    softmax: Softmax,
) -> None:
    if not all(t.is_contiguous() for t in (out, q, keys, values, pages, decodes, prefills)):
        raise ValueError("paged_attention takes contiguous tensors")
    gpu = gpus.describe(q.device)
    (_, heads, dim), kv_heads = q.shape, keys.shape[1]
    block_d = max(16, triton.next_power_of_2(dim))
    row_bytes = block_d * q.element_size()
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "BLOCK_D": block_d}
    scale, softcap = softmax.scale * _LOG2_E.value, softmax.softcap * _LOG2_E.value
    constants = {**shape, "PAGE": PAGE_SIZE, "WINDOW": softmax.window, "SOFTCAP": softcap}

    if len(prefills):
        # Two programs of 64 rows share a processor, so one's softmax hides behind the other's
        # products. Without tensor cores, float32 needs more registers.
        blocks = _fit(gpu, row_bytes, 64 if q.element_size() == 2 else 32)
        gpus.launch(
            attention_kernel, (len(prefills) * heads, SEGMENT_TOKENS // blocks["BLOCK_M"]), gpu,
            out, None, q, keys, values, pages, prefills, softmax.sinks, scale, 0,
            DECODE=False, **constants, **blocks,
        )  # fmt: skip
    if not len(decodes):
        return

    rows = max(16, triton.next_power_of_2(heads // kv_heads))
    blocks = _fit(gpu, row_bytes, rows) | {"BLOCK_M": rows}
    programs = len(decodes) * kv_heads
    parts = min(max(2 * gpu.processors // programs, 1), _MAX_SPLITS)
    partials, log_masses = out, None
    if parts > 1:
        partials = q.new_empty(len(decodes), heads, parts, dim, dtype=torch.float32)
        log_masses = q.new_empty(len(decodes), heads, parts, dtype=torch.float32)
    gpus.launch(
        attention_kernel, (programs, parts), gpu,
        partials, log_masses, q, keys, values, pages, decodes, softmax.sinks, scale,
        min(len(prefills), 1),
        DECODE=True, **constants, **blocks,
    )  # fmt: skip
    if parts > 1:
        gpus.launch(
            merge_kernel, (len(decodes), heads), gpu,
            out, partials, log_masses, decodes, parts,
            DIM=dim, BLOCK_P=_MAX_SPLITS, BLOCK_D=block_d,
        )  # fmt: skip
