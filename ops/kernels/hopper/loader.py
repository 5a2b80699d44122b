"""The GEMM's loading warps: they stream x and the weight, and then h and B, through one ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ... import layout
from ..blocks import load_spans, pick, pick_descriptor, span_union
from ..columns import b_column, bias_column, gain_column
from ..handover import wait_for_input
from .pipeline import row_major_layout, send, view, wait_until_empty
from .tasks import Adapters, Problem, Shared, Task, Tiles, columns_of, find_task, rows_of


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
        tma.async_copy_global_to_shared(
            halves[panel % BUILD.halves], at, filled, panels.index(panel)
        )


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
            async_copy.async_copy_global_to_shared(
                panels.index(panel), rows + k, m_mask & (k < inputs)
            )
        _commit(shared, stage)
    else:
        filled = shared.ring.filled.index(stage)
        tma.async_copy_global_to_shared(x, [task.first_row, k0], filled, shared.x.index(stage))


@gluon.jit
def _find_tiles(task: Task, problem: Problem, adapters: Adapters, BUILD: gl.constexpr) -> Tiles:
    # Each warp looks at every row, so that none waits for another.
    PER_THREAD: gl.constexpr = (BUILD.block_m + 31) // 32
    LAYOUT: gl.constexpr = gl.BlockedLayout([PER_THREAD], [32], [4], [0])
    m, m_mask = rows_of(task, problem, BUILD, LAYOUT)
    first_tile, end_tile = load_spans(
        adapters.spans, m // BUILD.rows_per_span, m_mask, adapters.num_tiles, adapters.width
    )
    begin, end = span_union(first_tile, end_tile, adapters.num_tiles)
    return Tiles(begin, end)


@gluon.jit
def _count_expand_steps(task: Task, tiles: Tiles, BUILD: gl.constexpr) -> gl.tensor:
    """Where K is split, the parts take the expand's steps in turn."""
    ranks = gl.maximum(tiles.end - tiles.begin, 0) * layout.TILE_RANK
    in_all = gl.cdiv(ranks, BUILD.block_r) * BUILD.halves
    return gl.cdiv(in_all - task.index % BUILD.parts, BUILD.parts)


@gluon.jit
def _tiles_with_vectors(task: Task, tiles: Tiles, adapters: Adapters, BUILD: gl.constexpr) -> Tiles:
    """All of the tiles if any has a gain or a bias, and else none."""
    begin, end = tiles
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    is_vector = lanes < 0
    HALVES: gl.constexpr = BUILD.halves
    for lookup in range(begin, end, 32):
        for half in gl.static_range(HALVES):
            table = pick(task.slice_id + half, adapters.tile_tables)
            entry = table + (lookup + lanes) * adapters.table_stride
            is_vector |= gl.load(gain_column(entry), lookup + lanes < end, -1) >= 0
            is_vector |= gl.load(bias_column(entry), lookup + lanes < end, -1) >= 0
    return Tiles(begin, gl.max(gl.where(is_vector, end, begin), 0))


@gluon.jit
def _expand_step(
    step: gl.tensor, task: Task, tiles: Tiles, adapters: Adapters, BUILD: gl.constexpr
) -> gl.tuple:
    """The half and the first tile that a step is for, and where each of its ranks starts in B."""
    step = step * BUILD.parts + task.index % BUILD.parts
    half = step % BUILD.halves
    first_tile = tiles.begin + step // BUILD.halves * (BUILD.block_r // layout.TILE_RANK)
    r = gl.arange(0, BUILD.block_r, gl.SliceLayout(0, row_major_layout(BUILD.block_r, 4)))
    tile = first_tile + r // layout.TILE_RANK
    entry = pick(task.slice_id + half, adapters.tile_tables) + tile * adapters.table_stride
    return half, first_tile, gl.load(b_column(entry), tile < tiles.end, -1)


@gluon.jit
def _expand(
    shared: Shared,
    turn: gl.tensor,
    upcoming: gl.tuple,
    spans: gl.tuple,
    task: Task,
    tiles: Tiles,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> None:
    """Load the expand as further steps. What a row or a column does not use becomes zeros."""
    TILE_RANK: gl.constexpr = layout.TILE_RANK
    LAYOUT: gl.constexpr = row_major_layout(BUILD.block_r, 4)
    r = gl.arange(0, BUILD.block_r, gl.SliceLayout(0, LAYOUT))
    w_row = gl.arange(0, shared.w.shape[1], gl.SliceLayout(1, LAYOUT))
    n, n_mask = columns_of(task, problem, w_row % BUILD.block_n)
    m, own_first, own_end = spans
    for step in range(_count_expand_steps(task, tiles, BUILD)):
        half, first_tile, starts = upcoming
        upcoming = _expand_step(step + 1, task, tiles, adapters, BUILD)
        tile = first_tile + r // TILE_RANK
        uses = (own_first[:, None] <= tile[None, :]) & (tile[None, :] < own_end[:, None])
        has_tile = starts >= 0
        if BUILD.experts:  # whose rows may use few of the tiles between their first and their last
            has_tile &= gl.max(uses.to(gl.int32), 0) > 0
        has_tile = gl.max_constancy(has_tile, TILE_RANK)[None, :]
        ranks = gl.max_contiguous(gl.multiple_of(starts + r % TILE_RANK, 16), TILE_RANK)
        stage = wait_until_empty(shared.ring, turn + step)
        async_copy.async_copy_global_to_shared(
            view(shared.w.index(stage), shared.w.shape[1], BUILD.block_r).index(0),
            adapters.b + n[:, None].to(gl.int64) * adapters.b_stride + ranks[None, :],
            has_tile & (n_mask & (w_row // BUILD.block_n == half))[:, None],
        )
        if BUILD.dependent:
            gdc_wait()
        # A row of h starts at the row's own first tile.
        h_rows = ((task.slice_id + half) * problem.rows + m).to(gl.int64) * adapters.width
        h_rows += (first_tile - own_first) * TILE_RANK
        async_copy.async_copy_global_to_shared(
            view(shared.x.index(stage), BUILD.block_m, BUILD.block_r).index(0),
            adapters.h + h_rows[:, None] + r[None, :],
            has_tile & uses,
        )
        if BUILD.experts:  # in place of the weight's arrival
            mbarrier.arrive(shared.ring.filled.index(stage))
        _commit(shared, stage)


@gluon.jit
def _own_spans(task: Task, problem: Problem, adapters: Adapters, BUILD: gl.constexpr) -> gl.tuple:
    """For `_expand`: the task's rows, and each one's first and end tile."""
    m, m_mask = rows_of(task, problem, BUILD, gl.SliceLayout(1, row_major_layout(BUILD.block_r, 4)))
    first_tile, end_tile = load_spans(
        adapters.spans, m // BUILD.rows_per_span, m_mask, adapters.num_tiles, adapters.width
    )
    return m, first_tile, end_tile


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
    """
    if BUILD.experts:  # the routes are inputs too
        wait_for_input(handover, BUILD.dependent)
    task = find_task(gl.program_id(0), problem, BUILD)
    num_letters, turn = 0, 0
    while task.num_rows > 0:
        halves = weights if BUILD.halves > 1 else (pick_descriptor(task.slice_id, weights),)
        first_row = task.expert * problem.expert_stride + task.first_column
        is_first = num_letters == 0
        lead = gl.where(
            is_first & (reads_ahead != 0), gl.minimum(task.num_steps, shared.w.shape[0]), 0
        )
        for stage in range(lead):
            k0 = task.first_input + stage * BUILD.block_k
            _start_weights(shared, stage, halves, first_row, k0, BUILD)

        source = _x_rows(x, task, problem, BUILD) if BUILD.experts else x
        if adapters is None:
            expand_steps = 0
        else:
            spans = _own_spans(task, problem, adapters, BUILD)
            tiles = _find_tiles(task, problem, adapters, BUILD)
            expand_steps = _count_expand_steps(task, tiles, BUILD)
            upcoming = _expand_step(0, task, tiles, adapters, BUILD)
        if not BUILD.experts and is_first:
            wait_for_input(handover, BUILD.dependent)
        for stage in range(lead):
            k0 = task.first_input + stage * BUILD.block_k
            _start_inputs(shared, stage, source, task, k0, problem.inputs, BUILD)
        send(shared.mailbox, num_letters, task + (expand_steps,))
        num_letters += 1

        for step in range(lead, task.num_steps):
            stage = wait_until_empty(shared.ring, turn + step)
            k0 = task.first_input + step * BUILD.block_k
            _start_weights(shared, stage, halves, first_row, k0, BUILD)
            _start_inputs(shared, stage, source, task, k0, problem.inputs, BUILD)
        turn += task.num_steps
        following = find_task(task.index + gl.num_programs(0), problem, BUILD)
        if BUILD.dependent and following.num_rows == 0:
            gdc_launch_dependents()
        if adapters is not None:
            _expand(shared, turn, upcoming, spans, task, tiles, problem, adapters, BUILD)
            turn += expand_steps
        if BUILD.vectors:
            send(shared.mailbox, num_letters, _tiles_with_vectors(task, tiles, adapters, BUILD))
            num_letters += 1
        task = following
    send(shared.mailbox, num_letters, task)
    if BUILD.dependent:  # this kernel's end must stand for its shrink's
        gdc_wait()
