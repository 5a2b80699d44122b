"""The GEMM's loading warps: they stream x and the weight, and then h and B, through one ring."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ... import layout
from ..blocks import LOOKUP_TILES, load_spans, pick, pick_descriptor, span_union
from ..columns import b_column, bias_column, gain_column
from ..handover import wait_for_input
from .gemm_tasks import Adapters, Problem, Shared, Task, Tiles, columns_of, find_task, rows_of
from .pipeline import one_each, row_major_layout, send, stage_of, view, wait_until_empty
from .renamed import async_load, tma_load


class _Sources(NamedTuple):
    """Where a task's steps along K come from."""

    halves: gl.tuple
    """The weight's descriptor, or the gate's and the up projection's."""
    x: gl.tensor
    """A descriptor or, with routes, `_x_rows`."""
    task: Task
    problem: Problem


class _Spans(NamedTuple):
    """A task's rows, each with its span."""

    m: gl.tensor
    first_tile: gl.tensor
    end_tile: gl.tensor


class _Lookup(NamedTuple):
    """The table's entries for LOOKUP_TILES tiles, in registers."""

    starts: gl.tuple
    """Of B, for each half."""
    vector_starts: gl.tuple


@gluon.jit
def _start_weights(
    shared: Shared,
    stage: gl.tensor,
    halves: gl.tuple,
    first_row: gl.tensor,
    k0: gl.tensor,
    BUILD: gl.constexpr,
) -> None:
    """One step of the weight, by the copy engine, which also takes x unless that is gathered."""
    filled = shared.ring.filled.index(stage)
    COPIED_ROWS: gl.constexpr = shared.w.shape[1] + (0 if BUILD.experts else BUILD.block_m)
    mbarrier.expect(filled, 2 * COPIED_ROWS * BUILD.block_k)
    PANELS: gl.constexpr = BUILD.halves * BUILD.block_k // 64
    panels = view(shared.w.index(stage), BUILD.block_n, 64)
    for panel in gl.static_range(PANELS):
        at = [first_row, k0 + panel // BUILD.halves * 64]
        tma_load(halves[panel % BUILD.halves], at, filled, panels.index(panel))


@gluon.jit
def _commit(shared: Shared, stage: gl.tensor) -> None:
    """Count the stage as filled once the threads' own copies have landed."""
    async_copy.mbarrier_arrive(shared.ring.filled.index(stage))
    mbarrier.arrive(shared.ring.filled.index(stage))


@gluon.jit
def _x_rows(x: gl.tensor, task: Task, problem: Problem, BUILD: gl.constexpr) -> gl.tuple:
    """For `_start_inputs`: where each routed pair's row of x starts, and which pairs exist."""
    m, m_mask = rows_of(task, problem, BUILD, gl.SliceLayout(1, row_major_layout(64, 4)))
    return (x + (m // BUILD.rows_per_x).to(gl.int64) * problem.inputs)[:, None], m_mask[:, None]


@gluon.jit
def _start_inputs(
    shared: Shared,
    stage: gl.tensor,
    x: gl.tensor,
    task: Task,
    k0: gl.tensor,
    inputs: gl.tensor,
    BUILD: gl.constexpr,
) -> None:
    """One step of x, which is a descriptor or, with routes, `_x_rows`."""
    if BUILD.experts:
        rows, m_mask = x
        PANELS: gl.constexpr = BUILD.block_k // 64
        panels = view(shared.x.index(stage), BUILD.block_m, 64)
        for panel in gl.static_range(PANELS):
            k = k0 + panel * 64 + gl.arange(0, 64, gl.SliceLayout(0, rows.type.layout))[None, :]
            async_load(panels.index(panel), rows + k, m_mask & (k < inputs))
        _commit(shared, stage)
    else:
        filled = shared.ring.filled.index(stage)
        tma_load(x, [task.first_row, k0], filled, shared.x.index(stage))


@gluon.jit
def _start_steps(
    shared: Shared,
    first_turn: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    sources: _Sources,
    BUILD: gl.constexpr,
    WEIGHTS: gl.constexpr,
    INPUTS: gl.constexpr,
) -> None:
    """Start to load these steps of a task: their weights, their inputs or both."""
    halves, x, task, problem = sources
    first_row = task.expert * problem.expert_stride + task.first_column
    for step in range(begin, end):
        k0 = step * BUILD.block_k
        stage = stage_of(shared.ring, first_turn + step)
        if WEIGHTS:
            wait_until_empty(shared.ring, first_turn + step)
            _start_weights(shared, stage, halves, first_row, k0, BUILD)
        if INPUTS:
            _start_inputs(shared, stage, x, task, k0, problem.inputs, BUILD)


@gluon.jit
def _own_spans(task: Task, problem: Problem, adapters: Adapters, BUILD: gl.constexpr) -> _Spans:
    """With a row for each thread, so that they take few registers until they are needed."""
    m, m_mask = rows_of(task, problem, BUILD, one_each(4))
    first_tile, end_tile = load_spans(
        adapters.spans, m // BUILD.rows_per_span, m_mask, adapters.num_tiles, adapters.width
    )
    return _Spans(m, first_tile, end_tile)


@gluon.jit
def _count_expand_steps(num_tiles: gl.tensor, BUILD: gl.constexpr) -> gl.tensor:
    """The halves take turns, each with zeros in the other's place."""
    return gl.cdiv(gl.maximum(num_tiles, 0) * layout.TILE_RANK, BUILD.block_r) * BUILD.halves


@gluon.jit
def _look_up(
    first_tile: gl.tensor, tiles: Tiles, task: Task, adapters: Adapters, BUILD: gl.constexpr
) -> _Lookup:
    tile = first_tile + gl.arange(0, LOOKUP_TILES, one_each(4))
    HALVES: gl.constexpr = BUILD.halves
    starts: gl.tuple = ()
    vector_starts: gl.tuple = ()
    for half in gl.static_range(HALVES):
        entry = pick(task.slice_id + half, adapters.tile_tables) + tile * adapters.table_stride
        starts += (gl.load(b_column(entry), tile < tiles.end, -1),)
        if BUILD.vectors:
            vector_starts += (gl.load(gain_column(entry), tile < tiles.end, -1),)
            vector_starts += (gl.load(bias_column(entry), tile < tiles.end, -1),)
    return _Lookup(starts, vector_starts)


@gluon.jit
def _start_expand_step(
    shared: Shared,
    turn: gl.tensor,
    must_wait: gl.tensor,
    half: gl.tensor,
    first_tile: gl.tensor,
    starts: gl.tensor,
    spans: _Spans,
    task: Task,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> None:
    """One step of B and h. `starts` is by rank. What a row or a column does not use is zero."""
    TILE_RANK: gl.constexpr = layout.TILE_RANK
    LAYOUT: gl.constexpr = row_major_layout(BUILD.block_r, 4)
    r = gl.arange(0, BUILD.block_r, gl.SliceLayout(0, LAYOUT))
    w_row = gl.arange(0, shared.w.shape[1], gl.SliceLayout(1, LAYOUT))
    n, n_mask = columns_of(task, problem, w_row % BUILD.block_n)
    tile = (first_tile + r // TILE_RANK)[None, :]
    uses = (spans.first_tile[:, None] <= tile) & (tile < spans.end_tile[:, None])
    has_tile = starts >= 0
    if BUILD.experts:  # whose rows may use few of the tiles between their first and their last
        has_tile &= gl.max(uses.to(gl.int32), 0) > 0
    has_tile = gl.max_constancy(has_tile, TILE_RANK)[None, :]
    ranks = gl.max_contiguous(gl.multiple_of(starts + r % TILE_RANK, 16), TILE_RANK)
    stage = wait_until_empty(shared.ring, turn)
    async_load(
        view(shared.w.index(stage), shared.w.shape[1], BUILD.block_r).index(0),
        adapters.b + n[:, None].to(gl.int64) * adapters.b_stride + ranks[None, :],
        has_tile & (n_mask & (w_row // BUILD.block_n == half))[:, None],
    )
    if BUILD.dependent and must_wait:
        gdc_wait()
    # A row of h starts at the row's own first tile.
    h_rows = ((task.slice_id + half) * problem.rows + spans.m).to(gl.int64) * adapters.width
    h_rows += (first_tile - spans.first_tile) * TILE_RANK
    async_load(
        view(shared.x.index(stage), BUILD.block_m, BUILD.block_r).index(0),
        adapters.h + h_rows[:, None] + r[None, :],
        has_tile & uses,
    )
    if BUILD.experts:  # in place of the weight's arrival
        mbarrier.arrive(shared.ring.filled.index(stage))
    _commit(shared, stage)


@gluon.jit
def _start_expand(
    shared: Shared,
    turn: gl.tensor,
    must_wait: gl.tensor,
    lookup: _Lookup,
    tiles: Tiles,
    spans: _Spans,
    task: Task,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> gl.tensor:
    """Load the expand as further steps. Returns whether any tile has a gain or a bias."""
    STEP_TILES: gl.constexpr = BUILD.block_r // layout.TILE_RANK
    r = gl.arange(0, BUILD.block_r, gl.SliceLayout(0, row_major_layout(BUILD.block_r, 4)))
    BY_ROW: gl.constexpr = gl.SliceLayout(1, row_major_layout(BUILD.block_r, 4))
    by_row = _Spans(
        gl.convert_layout(spans.m, BY_ROW)
        if BUILD.experts
        else rows_of(task, problem, BUILD, BY_ROW)[0],
        gl.convert_layout(spans.first_tile, BY_ROW),
        gl.convert_layout(spans.end_tile, BY_ROW),
    )
    is_vector = gl.full(lookup.starts[0].shape, False, gl.int1, lookup.starts[0].type.layout)
    for first_tile in range(tiles.begin, tiles.end, LOOKUP_TILES):
        starts, vector_starts = lookup
        for each in gl.static_range(len(vector_starts)):
            is_vector |= vector_starts[each] >= 0
        lookup = _look_up(first_tile + LOOKUP_TILES, tiles, task, adapters, BUILD)
        num_tiles = gl.minimum(tiles.end - first_tile, LOOKUP_TILES)
        for step in range(_count_expand_steps(num_tiles, BUILD)):
            half, skipped = step % BUILD.halves, step // BUILD.halves * STEP_TILES
            of_half = gl.where(half == 0, starts[0], starts[len(starts) - 1])
            by_rank = gl.gather(of_half, skipped + r // layout.TILE_RANK, 0)
            _start_expand_step(
                shared, turn, must_wait, half, first_tile + skipped, by_rank, by_row, task, problem,
                adapters, BUILD,
            )  # fmt: skip
            turn += 1
            must_wait = gl.to_tensor(False)
    return gl.max(is_vector.to(gl.int32), 0) > 0


@gluon.jit
def load(
    shared: Shared,
    x: gl.tensor,
    weights: gl.tuple,
    problem: Problem,
    adapters: Adapters,
    handover: gl.tensor,
    reads_ahead: gl.tensor,
    BUILD: gl.constexpr,
) -> None:
    """Load this program's tasks, and then announce one that does not exist.

    If it `reads_ahead`, the first task's weight fills the ring while x is still being computed.
    Each table is read some steps before it is needed, so that the ring does not run dry.
    """
    if reads_ahead == 0:
        wait_for_input(handover, BUILD.dependent)
    block = gl.program_id(0)
    task = find_task(block, problem, BUILD)
    num_steps = gl.cdiv(problem.inputs, BUILD.block_k)
    lead = gl.minimum(num_steps, shared.w.shape[0])
    num_letters, turn = 0, 0
    must_wait = gl.to_tensor(True)  # for the shrink, and only once: it stalls the loads under way
    if adapters is not None:
        zeros = 0 * gl.arange(0, BUILD.block_m, one_each(4))
        spans = _Spans(zeros, zeros, zeros)
    while task.num_rows > 0:
        halves = weights if BUILD.halves > 1 else (pick_descriptor(task.slice_id, weights),)
        inputs = _x_rows(x, task, problem, BUILD) if BUILD.experts else x
        sources = _Sources(halves, inputs, task, problem)
        is_ahead = (reads_ahead != 0) & (num_letters == 0)
        if is_ahead:
            _start_steps(shared, turn, 0, lead, sources, BUILD, True, False)
        if adapters is not None and num_letters == 0:
            spans = _own_spans(task, problem, adapters, BUILD)
        if is_ahead:
            wait_for_input(handover, BUILD.dependent)
            _start_steps(shared, turn, 0, lead, sources, BUILD, False, True)
        else:
            _start_steps(shared, turn, 0, lead, sources, BUILD, True, True)

        expand_steps = 0
        if adapters is not None:
            begin, end = span_union(spans.first_tile, spans.end_tile, adapters.num_tiles)
            tiles = Tiles(begin, end)
            expand_steps = _count_expand_steps(end - begin, BUILD)
        send(shared.mailbox, num_letters, task + (expand_steps,))
        num_letters += 1
        block += gl.num_programs(0)
        following = find_task(block, problem, BUILD)
        if adapters is not None:
            lookup = _look_up(begin, tiles, task, adapters, BUILD)
            following_spans = _own_spans(following, problem, adapters, BUILD)

        # The next kernels take a while to launch. A shrink among them would slow this one's end.
        late = gl.maximum(num_steps - 2 * lead, lead) if adapters is None else num_steps
        _start_steps(shared, turn, lead, late, sources, BUILD, True, True)
        if BUILD.dependent and following.num_rows == 0:
            gdc_launch_dependents()
        if adapters is None:
            _start_steps(shared, turn, late, num_steps, sources, BUILD, True, True)
        turn += num_steps
        if adapters is not None:
            has_vectors = _start_expand(
                shared, turn, must_wait, lookup, tiles, spans, task, problem, adapters, BUILD
            )
            turn += expand_steps
            must_wait &= expand_steps == 0
            spans = following_spans
        if BUILD.vectors:
            send(shared.mailbox, num_letters, Tiles(begin, gl.where(has_vectors, end, begin)))
            num_letters += 1
        task = following
    send(shared.mailbox, num_letters, task)
    if BUILD.dependent:  # this kernel's end must stand for its shrink's
        gdc_wait()
