"""Attention for spans whose rows see one another, such as an image's in Gemma."""

import triton
import triton.language as tl

from .columns import load_segment
from .context import context_of, oldest_seen
from .online_softmax import attend_blocks, normalize, nothing_seen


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
    SHAPE: tl.constexpr,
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
        segments, tl.program_id(0) // SHAPE.heads
    )
    m, d, e = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    head = tl.program_id(0) % SHAPE.heads
    kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
    context = context_of(keys, values, pages, kv_head, first_page, group, SHAPE)
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    length = first_position + num_rows
    for first in range(tl.program_id(1) * BLOCK_M, num_rows, tl.num_programs(1) * BLOCK_M):
        is_row = first + m < num_rows
        head_rows = ((first_row + first + m).to(tl.int64) * SHAPE.heads + head)[:, None]
        mask = is_row[:, None] & (d < SHAPE.key_dim)
        query = tl.load(q + head_rows * SHAPE.key_dim + d[None, :], mask, 0.0)
        oldest = oldest_seen(first_position + first, SHAPE)
        state = attend_blocks(
            nothing_seen(sinks, m * 0 + head, is_row, BLOCK_V), query, first_position + first + m,
            context, oldest // BLOCK_N, tl.cdiv(length, BLOCK_N), oldest, length, scale,
            SHAPE, BLOCK_N, MASKED=True, CAUSAL=False,
        )  # fmt: skip
        result = normalize(state, kv_scales).to(out.dtype.element_ty)
        places = head_rows * SHAPE.value_dim + e[None, :]
        tl.store(out + places, result, is_row[:, None] & (e < SHAPE.value_dim))
