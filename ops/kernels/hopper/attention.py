"""Prefill attention, with each page's softmax hidden behind the tensor cores' next products.

A task is one query head of one segment. One warp draws tasks and loads their pages, and two warp
groups each attend for half of the segment's rows.
"""

import math
from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...layout import PAGE_SIZE, SEGMENT_TOKENS, Segment, Softmax
from ..columns import load_segment
from ..counters import Counters
from ..gpu import Gpu, launch
from .pipeline import (
    Ring,
    accumulator_layout,
    describe,
    new_accumulator,
    new_ring,
    new_stages,
    one_each,
    release,
    row_major_layout,
    stage_by_hand,
    stage_of,
    wait_until_empty,
    wait_until_full,
)

_MAX_HEAD_SIZE = 128
"""Past this, neither registers nor shared memory hold the pipeline."""
_STAGES = 4
_LOG2_E = math.log2(math.e)


class _Shape(NamedTuple):
    """What a build is for."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    key_stride: int
    """From one slot to the next."""
    value_stride: int
    page_stride: int
    """From one of a sequence's page numbers to the next."""
    window: int
    softcap: float
    """Times log2(e), like the scores."""
    log2_e: float = _LOG2_E
    page: int = PAGE_SIZE
    rows: int = SEGMENT_TOKENS // 2
    """Of one warp group."""


class _Shared(NamedTuple):
    """What the loader hands to the two warp groups."""

    task_ring: Ring
    task: gl.shared_memory_descriptor
    queries: gl.shared_memory_descriptor
    """One block for each warp group."""
    page_ring: Ring
    key_pages: gl.shared_memory_descriptor
    value_pages: gl.shared_memory_descriptor


class _Operands(NamedTuple):
    """What the warp groups read and write by themselves."""

    out: gl.tensor
    key_cache: gl.tensor
    value_cache: gl.tensor
    pages: gl.tensor
    segments: gl.tensor
    sinks: gl.tensor
    scale: gl.tensor
    num_tasks: gl.tensor


class _Running(NamedTuple):
    """An online softmax, by row."""

    row_max: gl.tensor
    row_sum: gl.tensor


@gluon.jit
def _segment_of(
    task: gl.tensor, segments: gl.tensor, num_tasks: gl.tensor, SHAPE: gl.constexpr
) -> Segment:
    """A request's later segments see more tokens, so they come first."""
    segment: Segment = load_segment(segments, (num_tasks - 1 - task) // SHAPE.heads)
    return segment


@gluon.jit
def _pages_seen(first_position: gl.tensor, num_rows: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """The range of a sequence's pages in which some of these rows see a token."""
    oldest = gl.maximum(first_position - SHAPE.window + 1, 0) if SHAPE.window else 0
    begin = oldest // SHAPE.page
    return begin, gl.where(num_rows > 0, gl.cdiv(first_position + num_rows, SHAPE.page), begin)


@gluon.jit
def _as_matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """[tokens, features], from the block of one head."""
    return block.reshape([block.shape[0], block.shape[2]])


@gluon.jit
def _load(
    shared: _Shared,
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
        first_row, num_rows, first_position, first_page = _segment_of(
            task, segments, num_tasks, SHAPE
        )
        head = task % SHAPE.heads
        kv_head = head // (SHAPE.heads // SHAPE.kv_heads)
        begin, end = _pages_seen(first_position, num_rows, SHAPE)
        own_pages = pages + first_page * SHAPE.page_stride
        page = gl.load(own_pages + begin * SHAPE.page_stride, begin < end, 0)
        ticket = gl.atomic_add(drawn, 1, sem="relaxed")

        filled = shared.task_ring.filled.index(wait_until_empty(shared.task_ring, task_turn))
        shared.task.store(gl.full([1], task, gl.int32, ONE))
        mbarrier.expect(filled, 2 * q.block_type.nbytes)
        for half in gl.static_range(2):
            at = [first_row + half * SHAPE.rows, head, 0]
            tma.async_copy_global_to_shared(q, at, filled, shared.queries.index(half))
        for index in range(begin, end):
            at = [page * SHAPE.page, kv_head, 0]
            page = gl.load(own_pages + (index + 1) * SHAPE.page_stride, index + 1 < end, 0)
            stage = wait_until_empty(shared.page_ring, turn)
            filled = shared.page_ring.filled.index(stage)
            mbarrier.expect(filled, keys.block_type.nbytes + values.block_type.nbytes)
            tma.async_copy_global_to_shared(keys, at, filled, shared.key_pages.index(stage))
            tma.async_copy_global_to_shared(values, at, filled, shared.value_pages.index(stage))
            turn += 1
        # Each task draws one ticket, so the last one can leave the counter as it was found.
        gl.store(drawn, 0, ticket == num_tasks - 1)
        task = gl.num_programs(0) + ticket
        task_turn += 1
    filled = shared.task_ring.filled.index(wait_until_empty(shared.task_ring, task_turn))
    shared.task.store(gl.full([1], task, gl.int32, ONE))
    mbarrier.arrive(filled)


@gluon.jit
def _start_scores(
    query: gl.tensor, keys: gl.shared_memory_descriptor, SHAPE: gl.constexpr
) -> gl.tensor:
    scores = new_accumulator(SHAPE.rows, keys.shape[0])
    return hopper.warpgroup_mma(query, keys.permute((1, 0)), scores, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    running: _Running,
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
    return _Running(row_max, running.row_sum * decay + gl.sum(weights, 1)), weights, decay


@gluon.jit
def _by_row(factors: gl.tensor, total: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    return gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def _as_operand(weights: gl.tensor, total: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def _attend_pages(
    state: gl.tuple,
    query: gl.tensor,
    shared: _Shared,
    begin: gl.tensor,
    end: gl.tensor,
    last: gl.tensor,
    first_turn: gl.tensor,
    first_position: gl.tensor,
    scale: gl.tensor,
    SHAPE: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """Score pages begin..end, each while the values of the page before it are being added up."""
    total, weights, running = state
    for index in range(begin, end):
        turn = first_turn + index
        keys = _as_matrix(shared.key_pages.index(stage_of(shared.page_ring, turn)))
        values = _as_matrix(shared.value_pages.index(stage_of(shared.page_ring, turn - 1)))
        scores = _start_scores(query, keys, SHAPE)
        total = hopper.warpgroup_mma(weights, values, total, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, deps=[scores])
        lead = first_position - index * SHAPE.page
        running, scores, decay = _weigh(running, scores, lead, scale, SHAPE, MASKED)
        # Here, since its branch keeps the assembler from moving the softmax behind the next wait.
        wait_until_full(shared.page_ring, first_turn + gl.minimum(index + 1, last))
        total, weights = hopper.warpgroup_mma_wait(0, deps=[total, weights])
        release(shared.page_ring, turn - 1)
        total *= _by_row(decay, total)
        weights = _as_operand(scores, total, weights.dtype)
    return total, weights, running


@gluon.jit
def _nothing_seen(
    sinks: gl.tensor, head: gl.tensor, SHAPE: gl.constexpr, TOKENS: gl.constexpr
) -> _Running:
    # A finite floor keeps the decay a number while a row has seen nothing.
    layout: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TOKENS, 4))
    ROWS: gl.constexpr = SHAPE.rows
    zeros = gl.zeros([ROWS], gl.float32, layout)
    if sinks is None:
        running = _Running(zeros - 1e30, zeros)
    else:
        running = _Running(zeros + gl.load(sinks + head).to(gl.float32) * SHAPE.log2_e, zeros + 1)
    return running


@gluon.jit
def _store(
    out: gl.tensor,
    total: gl.tensor,
    running: _Running,
    rows: Segment,
    head: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    """Store these rows' result. Returns whether it is finite."""
    LAYOUT: gl.constexpr = row_major_layout(total.shape[1], 4)
    total *= _by_row(1 / gl.maximum(running.row_sum, 1e-30), total)
    result = gl.convert_layout(total.to(out.dtype.element_ty), LAYOUT)
    m = gl.arange(0, SHAPE.rows, gl.SliceLayout(1, LAYOUT))[:, None]
    e = gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    out += (gl.cast(rows.first_row, gl.int64) * SHAPE.heads + head) * SHAPE.value_dim
    mask = (m < rows.num_rows) & (e < SHAPE.value_dim)
    gl.store(out + (m * SHAPE.heads * SHAPE.value_dim + e), result, mask)
    is_row = gl.arange(0, SHAPE.rows, gl.SliceLayout(1, total.type.layout)) < rows.num_rows
    return gl.abs(gl.sum(gl.where(is_row, gl.sum(total, 1), 0.0))) < float("inf")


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
def _attend_again(
    query: gl.tensor,
    operands: _Operands,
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

    oldest = gl.maximum(rows.first_position - SHAPE.window + 1, 0) if SHAPE.window else 0
    running = _nothing_seen(operands.sinks, head, SHAPE, 16)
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
        scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(query, staged_key, SHAPE)])
        lead = rows.first_position - first
        running, scores, decay = _weigh(running, scores, lead, operands.scale, SHAPE, True)
        total *= _by_row(decay, total)
        total = hopper.warpgroup_mma(_as_operand(scores, total, value.dtype), staged_value, total)
    finite_rows = Segment(rows.first_row, length - rows.first_position, 0, 0)
    _store(operands.out, total, running, finite_rows, head, SHAPE)


@gluon.jit
def _attend(shared: _Shared, operands: _Operands, HALF: gl.constexpr, SHAPE: gl.constexpr) -> None:
    """Attend for one half of the rows of each task that the loader hands out."""
    ONE: gl.constexpr = one_each(4)
    DTYPE: gl.constexpr = shared.value_pages.dtype
    BLOCK_V: gl.constexpr = shared.value_pages.shape[3]
    QUERY: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(SHAPE.page, 4), 2)
    ring = shared.page_ring
    task_turn, turn = 0, 0
    wait_until_full(shared.task_ring, task_turn)
    task = gl.max(shared.task.load(ONE), 0)
    while task < operands.num_tasks:
        segment = _segment_of(task, operands.segments, operands.num_tasks, SHAPE)
        query = _as_matrix(shared.queries.index(HALF)).load(QUERY)
        release(shared.task_ring, task_turn)
        head = task % SHAPE.heads
        rows = Segment(
            segment.first_row + HALF * SHAPE.rows,
            gl.minimum(segment.num_rows - HALF * SHAPE.rows, SHAPE.rows),
            segment.first_position + HALF * SHAPE.rows,
            segment.first_page,
        )
        first_loaded, end_loaded = _pages_seen(segment.first_position, segment.num_rows, SHAPE)
        first_turn = turn - first_loaded
        end = first_loaded
        if rows.num_rows > 0:
            end = _pages_seen(rows.first_position, rows.num_rows, SHAPE)[1]
            keys = _as_matrix(shared.key_pages.index(wait_until_full(ring, turn)))
            scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(query, keys, SHAPE)])
            running, scores, _ = _weigh(
                _nothing_seen(operands.sinks, head, SHAPE, SHAPE.page), scores,
                rows.first_position - first_loaded * SHAPE.page, operands.scale, SHAPE, True,
            )  # fmt: skip
            wait_until_full(ring, first_turn + gl.minimum(first_loaded + 1, end - 1))
            total = new_accumulator(SHAPE.rows, BLOCK_V)
            state = (total, _as_operand(scores, total, DTYPE), running)
            # Every row sees the pages from `whole` to `diagonal` whole, so those need no mask.
            whole = first_loaded + 1
            if SHAPE.window:
                past_oldest = gl.maximum(rows.first_position + SHAPE.rows - SHAPE.window, 0)
                whole = gl.minimum(gl.maximum(gl.cdiv(past_oldest, SHAPE.page), whole), end)
                state = _attend_pages(
                    state, query, shared, first_loaded + 1, whole, end - 1, first_turn,
                    rows.first_position, operands.scale, SHAPE, True,
                )  # fmt: skip
            diagonal = gl.maximum(rows.first_position // SHAPE.page, whole)
            state = _attend_pages(
                state, query, shared, whole, diagonal, end - 1, first_turn,
                rows.first_position, operands.scale, SHAPE, False,
            )  # fmt: skip
            total, weights, running = _attend_pages(
                state, query, shared, diagonal, end, end - 1, first_turn,
                rows.first_position, operands.scale, SHAPE, True,
            )  # fmt: skip
            values = _as_matrix(shared.value_pages.index(stage_of(ring, first_turn + end - 1)))
            total = hopper.warpgroup_mma(weights, values, total)
            release(ring, first_turn + end - 1)
            if not _store(operands.out, total, running, rows, head, SHAPE):
                _attend_again(query, operands, rows, head, SHAPE, BLOCK_V)
        for index in range(end, end_loaded):
            wait_until_full(ring, first_turn + index)
            release(ring, first_turn + index)
        turn = first_turn + end_loaded
        task_turn += 1
        wait_until_full(shared.task_ring, task_turn)
        task = gl.max(shared.task.load(ONE), 0)


@gluon.jit(do_not_specialize=["group", "num_tasks"])
def prefill_kernel(
    out: gl.tensor,
    q_blocks: gl.tensor,
    key_blocks: gl.tensor,
    value_blocks: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    pages: gl.tensor,
    segments: gl.tensor,
    sinks: gl.tensor,
    drawn: gl.tensor,
    scale: gl.tensor,
    group: gl.tensor,
    num_tasks: gl.tensor,
    SHAPE: gl.constexpr,
    STAGES: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """Attention for a table of segments. Each program draws tasks until there are none."""
    shared = _Shared(
        new_ring(1, 1, 2),
        gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_stages(q_blocks, 2),
        new_ring(STAGES, 1, 2),
        new_stages(key_blocks, STAGES),
        new_stages(value_blocks, STAGES),
    )
    hopper.fence_async_shared()
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    pages += group
    operands = _Operands(out, keys, values, pages, segments, sinks, scale, num_tasks)
    sources = (q_blocks, key_blocks, value_blocks)
    gl.warp_specialize(
        [
            (_attend, (shared, operands, 0, SHAPE)),
            (_attend, (shared, operands, 1, SHAPE)),
            (_load, (shared, sources, pages, segments, drawn, num_tasks, SHAPE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def takes(gpu: Gpu, q: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether `attend` is for this GPU, and for heads of this type, size and alignment."""
    return gpu.is_hopper and all(
        t.element_size() == 2
        and t.shape[2] <= _MAX_HEAD_SIZE
        and not (t.shape[2] % 8 or t.stride(0) % 8 or t.data_ptr() % 16)
        for t in (q, keys, values)
    )


def attend(
    gpu: Gpu,
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    prefills: Tensor,
    softmax: Softmax,
    group: int,
) -> None:
    """The prefills of `paged_attention`."""
    _, heads, key_dim = q.shape
    _, kv_heads, value_dim = values.shape
    block_d, block_v = (max(64, triton.next_power_of_2(size)) for size in (key_dim, value_dim))
    shape = _Shape(
        heads, kv_heads, key_dim, value_dim, keys.stride(0), values.stride(0), pages.shape[1],
        softmax.window, softmax.softcap * _LOG2_E,
    )  # fmt: skip
    num_tasks = len(prefills) * heads
    launch(
        prefill_kernel, (min(num_tasks, gpu.processors),), gpu,
        out, describe(q, shape.rows, 1, block_d), describe(keys, PAGE_SIZE, 1, block_d),
        describe(values, PAGE_SIZE, 1, block_v), keys, values, pages, prefills, softmax.sinks,
        Counters.of(q.device).prefill, softmax.scale * _LOG2_E, group, num_tasks,
        SHAPE=shape, STAGES=_STAGES, num_warps=4,
    )  # fmt: skip
