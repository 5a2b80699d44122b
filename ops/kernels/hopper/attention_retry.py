"""Attention's slow path, for rows whose result is not finite only because of other tokens."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...layout import Segment
from ..context import oldest_seen
from .attention_softmax import as_operand, by_row, nothing_seen, start_scores, store, weigh
from .attention_tasks import Operands
from .pipeline import new_accumulator, row_major_layout, stage_by_hand


@gluon.jit
def _gather(
    cache: gl.tensor,
    pages: gl.tensor,
    first: gl.tensor,
    oldest: gl.tensor,
    length: gl.tensor,
    STRIDE: gl.constexpr,
    DIM: gl.constexpr,
    BLOCK: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    """One head's keys or values for 16 tokens from `first` on; zeros outside oldest..length."""
    LAYOUT: gl.constexpr = row_major_layout(BLOCK, 4)
    position = first + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    is_seen = (oldest <= position) & (position < length)
    page = gl.load(pages + position // SHAPE.page * SHAPE.page_stride, is_seen, 0)
    slot = page.to(gl.int64) * SHAPE.page + position % SHAPE.page
    return gl.load(cache + slot * STRIDE + d, is_seen & (d < DIM), 0.0)


@gluon.jit
def attend_again(
    query: gl.tensor,
    operands: Operands,
    rows: Segment,
    head: gl.tensor,
    SHAPE: gl.constexpr,
    BLOCK_V: gl.constexpr,
) -> None:
    """Attend for the rows before the first whose own value is not finite, without whole pages.

    A zero weight does not hide NaN: neither a later row's, nor that of a slot that no row sees.
    """
    BLOCK_D: gl.constexpr = query.shape[1]
    kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
    keys = operands.key_cache + kv_head * SHAPE.key_dim
    values = operands.value_cache + kv_head * SHAPE.value_dim
    pages = operands.pages + rows.first_page * SHAPE.page_stride
    length = rows.first_position + rows.num_rows
    for first in range(rows.first_position, rows.first_position + rows.num_rows, 16):
        own = _gather(
            values, pages, first, 0, length, SHAPE.value_stride, SHAPE.value_dim, BLOCK_V, SHAPE
        )
        position = first + gl.arange(0, 16, gl.SliceLayout(1, own.type.layout))
        is_finite = gl.abs(gl.sum(own.to(gl.float32), 1)) < float("inf")
        length = gl.min(gl.where(is_finite, length, gl.minimum(position, length)), 0)

    oldest = oldest_seen(rows.first_position, SHAPE)
    running = nothing_seen(operands.sinks, head, SHAPE, 16)
    total = new_accumulator(SHAPE.rows, BLOCK_V)
    for first in range(oldest, gl.where(length > rows.first_position, length, 0), 16):
        key = _gather(
            keys, pages, first, oldest, length, SHAPE.key_stride, SHAPE.key_dim, BLOCK_D, SHAPE
        )
        value = _gather(
            values, pages, first, oldest, length, SHAPE.value_stride, SHAPE.value_dim, BLOCK_V,
            SHAPE,
        )  # fmt: skip
        staged_key, staged_value = stage_by_hand(key), stage_by_hand(value)
        scores = hopper.warpgroup_mma_wait(0, deps=[start_scores(query, staged_key, SHAPE)])
        lead = rows.first_position - first
        running, scores, decay = weigh(running, scores, lead, operands.scale, SHAPE, True)
        total *= by_row(decay, total)
        total = hopper.warpgroup_mma(as_operand(scores, total, value.dtype), staged_value, total)
    finite_rows = Segment(rows.first_row, length - rows.first_position, 0, 0)
    store(operands.out, total, running, finite_rows, head, SHAPE)
