"""How attention's work is divided, and the warp that hands it out.

A task is one query head of one segment.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...layout import Segment
from ..columns import load_segment
from ..context import oldest_seen
from .pipeline import Ring, one_each, wait_until_empty
from .renamed import tma_load


class Shared(NamedTuple):
    """What the loader hands to the two warp groups."""

    task_ring: Ring
    task: gl.shared_memory_descriptor
    queries: gl.shared_memory_descriptor
    """One block for each warp group."""
    page_ring: Ring
    key_pages: gl.shared_memory_descriptor
    value_pages: gl.shared_memory_descriptor


class Operands(NamedTuple):
    """What the warp groups read and write by themselves."""

    out: gl.tensor
    key_cache: gl.tensor
    value_cache: gl.tensor
    pages: gl.tensor
    segments: gl.tensor
    sinks: gl.tensor
    scale: gl.tensor
    num_tasks: gl.tensor


@gluon.jit
def segment_of(
    task: gl.tensor, segments: gl.tensor, num_tasks: gl.tensor, SHAPE: gl.constexpr
) -> Segment:
    """A request's later segments see more tokens, so they come first."""
    segment: Segment = load_segment(segments, (num_tasks - 1 - task) // SHAPE.heads)
    return segment


@gluon.jit
def pages_seen(first_position: gl.tensor, num_rows: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """The range of a sequence's pages in which some of these rows see a token."""
    begin = oldest_seen(first_position, SHAPE) // SHAPE.page
    return begin, gl.where(num_rows > 0, gl.cdiv(first_position + num_rows, SHAPE.page), begin)


@gluon.jit
def load(
    shared: Shared,
    sources: gl.tuple,
    pages: gl.tensor,
    segments: gl.tensor,
    drawn: gl.tensor,
    num_tasks: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """Hand out tasks with their queries, keys and values, and then a task that does not exist."""
    ONE: gl.constexpr = one_each(1)
    q, keys, values = sources
    task, task_turn, turn = gl.program_id(0), 0, 0
    while task < num_tasks:
        first_row, num_rows, first_position, first_page = segment_of(
            task, segments, num_tasks, SHAPE
        )
        head = task % SHAPE.heads
        kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
        begin, end = pages_seen(first_position, num_rows, SHAPE)
        own_pages = pages + first_page * SHAPE.page_stride
        page = gl.load(own_pages + begin * SHAPE.page_stride, begin < end, 0)
        ticket = gl.atomic_add(drawn, 1, sem="relaxed")

        filled = shared.task_ring.filled.index(wait_until_empty(shared.task_ring, task_turn))
        shared.task.store(gl.full([1], task, gl.int32, ONE))
        mbarrier.expect(filled, 2 * q.block_type.nbytes)
        for half in gl.static_range(2):
            at = [first_row + half * SHAPE.rows, head, 0]
            tma_load(q, at, filled, shared.queries.index(half))
        for index in range(begin, end):
            at = [page * SHAPE.page, kv_head, 0]
            page = gl.load(own_pages + (index + 1) * SHAPE.page_stride, index + 1 < end, 0)
            stage = wait_until_empty(shared.page_ring, turn)
            filled = shared.page_ring.filled.index(stage)
            mbarrier.expect(filled, keys.block_type.nbytes + values.block_type.nbytes)
            tma_load(keys, at, filled, shared.key_pages.index(stage))
            tma_load(values, at, filled, shared.value_pages.index(stage))
            turn += 1
        # Each task draws one ticket, so the last one can leave the counter as it was found.
        gl.store(drawn, 0, ticket == num_tasks - 1)
        task = gl.num_programs(0) + ticket
        task_turn += 1
    filled = shared.task_ring.filled.index(wait_until_empty(shared.task_ring, task_turn))
    shared.task.store(gl.full([1], task, gl.int32, ONE))
    mbarrier.arrive(filled)
