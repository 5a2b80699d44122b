"""Attention for spans whose rows see one another, such as an image's in Gemma."""

import triton
import triton.language as tl

from .columns import load_segment
from .online_softmax import Cache, attend_blocks, normalize, nothing_seen


@triton.jit(do_not_specialize=["group"])
def two_way_kernel(
    out: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    segments: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    GROUPS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each row of a segment sees up to the segment's end. The grid is (heads x segments, n).

    A head's n programs take its blocks of rows in turn. A row's sums have one order in any step.
    """
    if DEPENDENT:  # it overwrites what causal attention has stored for these rows
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    first_row, num_rows, first_position, first_page = load_segment(
        segments, tl.program_id(0) // HEADS
    )
    m, d, e = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    keys += kv_head * KEY_DIM
    values += kv_head * VALUE_DIM
    pages += first_page * GROUPS + group
    CACHE: tl.constexpr = Cache(KEY_DIM, VALUE_DIM, KEY_STRIDE, VALUE_STRIDE, PAGE, GROUPS)
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    length = first_position + num_rows
    for first in range(tl.program_id(1) * BLOCK_M, num_rows, tl.num_programs(1) * BLOCK_M):
        is_row = first + m < num_rows
        head_rows = ((first_row + first + m).to(tl.int64) * HEADS + head)[:, None]
        query = tl.load(q + head_rows * KEY_DIM + d[None, :], is_row[:, None] & (d < KEY_DIM), 0.0)
        oldest = tl.maximum(first_position + first - WINDOW + 1, 0) if WINDOW else 0
        state = attend_blocks(
            nothing_seen(sinks, m * 0 + head, is_row, BLOCK_V), query, first_position + first + m,
            keys, values, pages, oldest // BLOCK_N, tl.cdiv(length, BLOCK_N), oldest, length, scale,
            CACHE, BLOCK_N, WINDOW, SOFTCAP, True, False,
        )  # fmt: skip
        result = normalize(state, kv_scales).to(out.dtype.element_ty)
        places = head_rows * VALUE_DIM + e[None, :]
        tl.store(out + places, result, is_row[:, None] & (e < VALUE_DIM))
