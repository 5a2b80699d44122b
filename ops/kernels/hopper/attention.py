"""Prefill attention, with each page's softmax hidden behind the tensor cores' next products.

One warp draws tasks and loads their pages, and two warp groups each attend for half of a task's
rows.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...layout import PAGE_SIZE, Segment
from ..context import Shape
from ..counters import Counters
from ..gpu import Gpu, launch, next_power_of_2
from .attention_retry import attend_again
from .attention_softmax import as_operand, by_row, nothing_seen, start_scores, store, weigh
from .attention_tasks import Operands, Shared, load, pages_seen, segment_of
from .pipeline import (
    accumulator_layout,
    describe,
    new_accumulator,
    new_ring,
    new_stages,
    one_each,
    release,
    stage_of,
    wait_until_full,
)

_MAX_HEAD_SIZE = 128
"""Past this, neither registers nor shared memory hold the pipeline."""
_STAGES = 4


@gluon.jit
def _as_matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """[tokens, features], from the block of one head."""
    return block.reshape([block.shape[0], block.shape[2]])


@gluon.jit
def _attend_pages(
    state: gl.tuple,
    query: gl.tensor,
    shared: Shared,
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
        scores = start_scores(query, keys, SHAPE)
        total = hopper.warpgroup_mma(weights, values, total, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, deps=[scores])
        lead = first_position - index * SHAPE.page
        running, scores, decay = weigh(running, scores, lead, scale, SHAPE, MASKED)
        # Here, since its branch keeps the assembler from moving the softmax behind the next wait.
        wait_until_full(shared.page_ring, first_turn + gl.minimum(index + 1, last))
        total, weights = hopper.warpgroup_mma_wait(0, deps=[total, weights])
        release(shared.page_ring, turn - 1)
        total *= by_row(decay, total)
        weights = as_operand(scores, total, weights.dtype)
    return total, weights, running


@gluon.jit
def _attend(shared: Shared, operands: Operands, HALF: gl.constexpr, SHAPE: gl.constexpr) -> None:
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
        segment = segment_of(task, operands.segments, operands.num_tasks, SHAPE)
        query = _as_matrix(shared.queries.index(HALF)).load(QUERY)
        # A barrier does not order these reads before the copy engine's write of the next queries.
        hopper.fence_async_shared()
        release(shared.task_ring, task_turn)
        head = task % SHAPE.heads
        rows = Segment(
            segment.first_row + HALF * SHAPE.rows,
            gl.minimum(segment.num_rows - HALF * SHAPE.rows, SHAPE.rows),
            segment.first_position + HALF * SHAPE.rows,
            segment.first_page,
        )
        first_loaded, end_loaded = pages_seen(segment.first_position, segment.num_rows, SHAPE)
        first_turn = turn - first_loaded
        end = first_loaded
        if rows.num_rows > 0:
            end = pages_seen(rows.first_position, rows.num_rows, SHAPE)[1]
            keys = _as_matrix(shared.key_pages.index(wait_until_full(ring, turn)))
            scores = hopper.warpgroup_mma_wait(0, deps=[start_scores(query, keys, SHAPE)])
            running, scores, _ = weigh(
                nothing_seen(operands.sinks, head, SHAPE, SHAPE.page), scores,
                rows.first_position - first_loaded * SHAPE.page, operands.scale, SHAPE, True,
            )  # fmt: skip
            wait_until_full(ring, first_turn + gl.minimum(first_loaded + 1, end - 1))
            total = new_accumulator(SHAPE.rows, BLOCK_V)
            state = (total, as_operand(scores, total, DTYPE), running)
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
            if not store(operands.out, total, running, rows, head, SHAPE):
                attend_again(query, operands, rows, head, SHAPE, BLOCK_V)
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
    shared = Shared(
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
    operands = Operands(out, keys, values, pages, segments, sinks, scale, num_tasks)
    sources = (q_blocks, key_blocks, value_blocks)
    gl.warp_specialize(
        [
            (_attend, (shared, operands, 0, SHAPE)),
            (_attend, (shared, operands, 1, SHAPE)),
            (load, (shared, sources, pages, segments, drawn, num_tasks, SHAPE)),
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
    sinks: Tensor | None,
    scale: float,
    group: int,
    shape: Shape,
) -> None:
    """The prefills of `paged_attention`. `scale` is times log2(e)."""
    block_d, block_v = (max(64, next_power_of_2(size)) for size in (shape.key_dim, shape.value_dim))
    num_tasks = len(prefills) * shape.heads
    launch(
        prefill_kernel, (min(num_tasks, gpu.processors),), gpu,
        out, describe(q, shape.rows, 1, block_d), describe(keys, PAGE_SIZE, 1, block_d),
        describe(values, PAGE_SIZE, 1, block_v), keys, values, pages, prefills, sinks,
        Counters.of(q.device).prefill, scale, group, num_tasks,
        SHAPE=shape, STAGES=_STAGES, num_warps=4,
    )  # fmt: skip
