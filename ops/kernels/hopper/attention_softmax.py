"""The steps of an online softmax, for the rows of one warp group."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ... import layout
from ...layout import Segment
from .pipeline import accumulator_layout, new_accumulator, row_major_layout


class Running(NamedTuple):
    """An online softmax, by row."""

    row_max: gl.tensor
    row_sum: gl.tensor


@gluon.jit
def start_scores(
    query: gl.tensor, keys: gl.shared_memory_descriptor, SHAPE: gl.constexpr
) -> gl.tensor:
    scores = new_accumulator(SHAPE.rows, keys.shape[0])
    return hopper.warpgroup_mma(query, keys.permute((1, 0)), scores, use_acc=False, is_async=True)


@gluon.jit
def weigh(
    running: Running,
    scores: gl.tensor,
    lead: gl.tensor,
    scale: gl.tensor,
    SHAPE: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Fold in a page, whose first token lies `lead` before the first row.

    Returns the new softmax, the page's weights, and the factor for what came before it.
    """
    LAYOUT: gl.constexpr = scores.type.layout
    if SHAPE.softcap > 0:
        scores = 2 / (1 + gl.exp(scores * (scale * (-2 / SHAPE.softcap)))) - 1  # tanh
        scale = SHAPE.softcap
    if MASKED:
        m = gl.arange(0, SHAPE.rows, gl.SliceLayout(1, LAYOUT))
        n = gl.arange(0, scores.shape[1], gl.SliceLayout(0, LAYOUT))
        own = (lead + m)[:, None]
        visible = n[None, :] <= own
        if SHAPE.window:
            visible = visible & (n[None, :] > own - SHAPE.window)
        scores = gl.where(visible, scores, float("-inf"))
    row_max = gl.maximum(running.row_max, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - row_max[:, None])
    decay = gl.exp2(running.row_max - row_max)
    return Running(row_max, running.row_sum * decay + gl.sum(weights, 1)), weights, decay


@gluon.jit
def by_row(factors: gl.tensor, total: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    return gl.convert_layout(factors, LAYOUT, assert_trivial=True)[:, None]


@gluon.jit
def as_operand(weights: gl.tensor, total: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def nothing_seen(
    sinks: gl.tensor, head: gl.tensor, SHAPE: gl.constexpr, TOKENS: gl.constexpr
) -> Running:
    # A finite floor keeps the decay a number while a row has seen nothing.
    LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TOKENS, 4))
    ROWS: gl.constexpr = SHAPE.rows
    zeros = gl.zeros([ROWS], gl.float32, LAYOUT)
    if sinks is None:
        running = Running(zeros - 1e30, zeros)
    else:
        running = Running(zeros + gl.load(sinks + head).to(gl.float32) * layout.LOG2_E, zeros + 1)
    return running


@gluon.jit
def store(
    out: gl.tensor,
    total: gl.tensor,
    running: Running,
    rows: Segment,
    head: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    """Store these rows' result. Returns whether it is finite."""
    LAYOUT: gl.constexpr = row_major_layout(total.shape[1], 4)
    total *= by_row(1 / gl.maximum(running.row_sum, 1e-30), total)
    result = gl.convert_layout(total.to(out.dtype.element_ty), LAYOUT)
    m = gl.arange(0, SHAPE.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    e = gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    out += (gl.cast(rows.first_row, gl.int64) * SHAPE.heads + head) * SHAPE.value_dim
    mask = (m < rows.num_rows) & (e < SHAPE.value_dim)
    gl.store(out + (m * SHAPE.heads * SHAPE.value_dim + e), result, mask)
    is_row = gl.arange(0, SHAPE.rows, gl.SliceLayout(1, total.type.layout)) < rows.num_rows
    return gl.abs(gl.sum(gl.where(is_row, gl.sum(total, 1), 0.0))) < float("inf")
