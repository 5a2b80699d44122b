"""How the GEMM's work is divided, and what its loader and its multiplying warps both know."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..blocks import pick
from .pipeline import Mailbox, Ring, receive


class Build(NamedTuple):
    """The constants of one build. `tuning.LinearConfig` explains the blocks."""

    block_m: int
    block_n: int
    """Columns of the output in one task."""
    block_k: int
    block_r: int
    transposed: bool
    halves: int
    """2 if a task takes the same block of a gate and an up projection, for their SwiGLU."""
    vectors: bool
    """Whether the tile tables have columns for gains and biases."""
    experts: int
    """0 for a linear without routes."""
    rows_per_x: int
    rows_per_span: int
    dependent: bool


class Problem(NamedTuple):
    """The sizes of a launch. With routes, a row is a routed pair."""

    rows: gl.tensor
    inputs: gl.tensor
    sizes: gl.tuple
    """Each slice's outputs."""
    expert_stride: gl.tensor
    """From one expert's rows of a weight, or its bias, to the next one's."""
    order: gl.tensor
    offsets: gl.tensor


class Adapters(NamedTuple):
    """`operands.expand_arguments`, as a record."""

    h: gl.tensor
    b: gl.tensor
    tile_tables: gl.tuple
    spans: gl.tensor
    scales: gl.tensor
    width: gl.tensor
    num_tiles: gl.tensor
    table_stride: gl.tensor
    b_stride: gl.tensor


class Shared(NamedTuple):
    """What the loader fills. A stage holds one step: of x and a weight, or of h and B."""

    mailbox: Mailbox
    ring: Ring
    x: gl.shared_memory_descriptor
    w: gl.shared_memory_descriptor


class Task(NamedTuple):
    """One block of the output."""

    first_row: gl.tensor
    """With routes, a place in `order`."""
    num_rows: gl.tensor
    """0 past the last task."""
    expert: gl.tensor
    slice_id: gl.tensor
    first_column: gl.tensor


class Tiles(NamedTuple):
    """A range of the step's rank tiles."""

    begin: gl.tensor
    end: gl.tensor


@gluon.jit
def receive_task(mailbox: Mailbox, turn: gl.tensor) -> gl.tuple:
    """A task, and the number of steps in its expand."""
    first_row, num_rows, expert, slice_id, first_column, expand_steps = receive(mailbox, turn, 6)
    return Task(first_row, num_rows, expert, slice_id, first_column), expand_steps


@gluon.jit
def _expert_block(block: gl.tensor, offsets: gl.tensor, BUILD: gl.constexpr) -> gl.tuple:
    """A block's first place in `order`, its number of pairs, and their expert.

    Each expert's pairs start a new block. Every warp works this out for itself.
    """
    SIZE: gl.constexpr = _whole_warp(BUILD.experts)
    e = gl.arange(0, SIZE, gl.BlockedLayout([SIZE // 32], [32], [4], [0]))
    starts = gl.load(offsets + e, e < BUILD.experts, 0)
    stops = gl.load(offsets + e + 1, e < BUILD.experts, 0)
    blocks = gl.cdiv(stops - starts, BUILD.block_m)
    ends = gl.associative_scan(blocks, 0, _add)
    is_own = (ends - blocks <= block) & (block < ends)
    firsts = starts + (block - ends + blocks) * BUILD.block_m
    count = gl.sum(gl.where(is_own, gl.minimum(stops - firsts, BUILD.block_m), 0), 0)
    return gl.sum(gl.where(is_own, firsts, 0), 0), count, gl.sum(gl.where(is_own, e, 0), 0)


@gluon.constexpr_function
def _whole_warp(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 32)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def find_task(block: gl.tensor, problem: Problem, BUILD: gl.constexpr) -> Task:
    """The task of this number. Those that run together share operands through the L2 cache."""
    # No block of columns straddles two slices.
    end0 = gl.cdiv(problem.sizes[0], BUILD.block_n)
    end1 = end0 + gl.cdiv(problem.sizes[1], BUILD.block_n)
    column_blocks = end0 if BUILD.halves > 1 else end1 + gl.cdiv(problem.sizes[2], BUILD.block_n)
    if BUILD.experts:
        column_block = block % column_blocks
        first_row, num_rows, expert = _expert_block(block // column_blocks, problem.offsets, BUILD)
    else:
        # Down a band of 16 blocks of rows, and then across.
        band = block // (16 * column_blocks) * 16
        height = gl.maximum(gl.minimum(gl.cdiv(problem.rows, BUILD.block_m) - band, 16), 1)
        within = block - band * column_blocks
        column_block = within // height
        first_row = (band + within % height) * BUILD.block_m
        num_rows = gl.minimum(gl.maximum(problem.rows - first_row, 0), BUILD.block_m)
        num_rows = gl.where(column_block < column_blocks, num_rows, 0)
        expert = gl.to_tensor(0)
    slice_id = (column_block >= end0).to(gl.int32) + (column_block >= end1).to(gl.int32)
    first_column = (column_block - gl.where(slice_id == 2, end1, slice_id * end0)) * BUILD.block_n
    return Task(first_row, num_rows, expert, slice_id, first_column)


@gluon.jit
def rows_of(task: Task, problem: Problem, BUILD: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """A task's rows, and which of them exist."""
    m = gl.arange(0, BUILD.block_m, LAYOUT)
    m_mask = m < task.num_rows
    m += task.first_row
    if BUILD.experts:
        m = gl.load(problem.order + m, m_mask, 0)
    return m, m_mask


@gluon.jit
def columns_of(task: Task, problem: Problem, n: gl.tensor) -> gl.tuple:
    """For these of a task's columns: their rows of B, and which of them exist."""
    outputs = pick(task.slice_id, problem.sizes)
    n += task.first_column
    return task.expert * outputs + n, n < outputs
