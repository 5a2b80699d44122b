"""The GEMM of dense 16-bit weights, for linears, SwiGLUs and experts, with expand in its pipeline.

Each program stays for many tasks. While its tensor cores finish one, its loader is already on the
next, so that neither the expand nor a new block waits for memory.
"""

from collections.abc import Sequence

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...layout import MAX_SLICES, Routes
from .. import split_k
from ..blocks import load_spans, pick, pick_descriptor
from ..columns import bias_column, gain_column
from ..counters import MAX_COUNTERS, Counters
from ..gpu import Gpu, launch
from ..operands import LoRAOperands, expand_arguments, pad_slices
from ..tuning import LinearConfig
from .loader import load
from .pipeline import (
    describe,
    matrix_layout,
    new_accumulator,
    new_mailbox,
    new_ring,
    new_stages,
    one_each,
    receive,
    release,
    row_major_layout,
    stage_of,
    view,
    wait_until_full,
)
from .tasks import Adapters, Build, Problem, Shared, Task, Tiles, columns_of, receive_task, rows_of

_LOADER_WARPS = 4
_LOADER_REGISTERS = 88
_REGISTER_FILE = 2**16


@gluon.jit
def _multiply(
    total: gl.tensor,
    shared: Shared,
    first_turn: gl.tensor,
    num_steps: gl.tensor,
    DEPTH: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.tensor:
    """Add the products of so many stages, which each hold DEPTH inputs."""
    FOLD: gl.constexpr = total.shape[0] // shared.w.shape[1] if TRANSPOSED else 1
    COLUMNS: gl.constexpr = 64 if FOLD > 1 else DEPTH
    PANELS: gl.constexpr = DEPTH // (FOLD * COLUMNS)
    gl.static_assert(PANELS > 0, "a step is too shallow to fold")
    total = hopper.warpgroup_mma_init(total)
    for turn in range(first_turn, first_turn + num_steps):
        stage = wait_until_full(shared.ring, turn)
        for panel in gl.static_range(PANELS):
            x = view(shared.x.index(stage), FOLD * shared.x.shape[1], COLUMNS).index(panel)
            w = view(shared.w.index(stage), FOLD * shared.w.shape[1], COLUMNS).index(panel)
            if TRANSPOSED:
                total = hopper.warpgroup_mma(w, x.permute((1, 0)), total, is_async=True)
            else:
                total = hopper.warpgroup_mma(x, w.permute((1, 0)), total, is_async=True)
        hopper.warpgroup_mma_wait(PANELS, deps=[total])
        before = stage_of(shared.ring, turn + shared.w.shape[0] - 1)
        mbarrier.arrive(shared.ring.emptied.index(before), pred=turn > first_turn)
    result = hopper.warpgroup_mma_wait(0, deps=[total])
    if num_steps > 0:
        release(shared.ring, first_turn + num_steps - 1)
    return result


@gluon.jit
def _unfold(total: gl.tensor, N: gl.constexpr, M: gl.constexpr) -> gl.tensor:
    """A transposed block, from the product of its panels stacked, which it holds on the diagonal.

    Tensor cores take 64 rows at once. Narrower blocks let a narrow weight keep every processor busy.
    """
    FOLD: gl.constexpr = total.shape[0] // N
    places = _places(total)
    is_diagonal = places // (FOLD * M * N) == places % (FOLD * M) // M
    stacked = gl.where(is_diagonal, total, 0.0).reshape([FOLD, N, FOLD, M])
    layout: gl.constexpr = gl.BlockedLayout([2, 1], [4, 8], [4, 1], [0, 1])
    return gl.convert_layout(gl.sum(gl.sum(stacked, 2), 0), layout)


@gluon.jit
def _split_columns(block: gl.tensor) -> gl.tuple:
    """The left half and the right. A thread holds the same places of both."""
    ROWS: gl.constexpr = block.shape[0]
    HALF: gl.constexpr = block.shape[1] // 2
    return gl.split(block.reshape([ROWS, 2, HALF]).permute((0, 2, 1)))


@gluon.jit
def _by_column(vector: gl.tensor, mask: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Load a value for each column, and spread it over the threads that hold that column."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, total.type.layout)
    return gl.convert_layout(gl.load(vector, mask, 0.0), LAYOUT).to(gl.float32)[None, :]


@gluon.jit
def _add_vectors(
    total: gl.tensor,
    slice_id: gl.tensor,
    task: Task,
    tiles: Tiles,
    biases: gl.tuple,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> gl.tensor:
    """Apply the bias, and then the adapters' own gains and biases, which few of them have."""
    own = gl.arange(0, BUILD.block_n, one_each(gl.num_warps()))
    n, n_mask = columns_of(task, problem, own)
    if biases is not None:
        bias = pick(slice_id, biases) + task.expert * problem.expert_stride + task.first_column
        total += _by_column(bias + own, n_mask, total)
    if BUILD.vectors and tiles.begin < tiles.end:
        m, m_mask = rows_of(task, problem, BUILD, gl.SliceLayout(1, total.type.layout))
        first_tile, end_tile = load_spans(
            adapters.spans, m // BUILD.rows_per_span, m_mask, adapters.num_tiles, adapters.width
        )
        for tile in range(tiles.begin, tiles.end):
            entry = pick(slice_id, adapters.tile_tables) + tile * adapters.table_stride
            uses = ((first_tile <= tile) & (tile < end_tile))[:, None]
            scale = gl.load(adapters.scales + tile)
            gain_at, bias_at = gl.load(gain_column(entry)), gl.load(bias_column(entry))
            if gain_at >= 0:
                gain = scale * _by_column(adapters.b + gain_at + n, n_mask, total)
                total = gl.where(uses, total * (1 + gain), total)
            if bias_at >= 0:
                shift = scale * _by_column(adapters.b + bias_at + n, n_mask, total)
                total = gl.where(uses, total + shift, total)
    return total


@gluon.jit
def _store(
    result: gl.tensor,
    ys: gl.tuple,
    y_strides: gl.tuple,
    task: Task,
    problem: Problem,
    BUILD: gl.constexpr,
) -> None:
    """Store a block by the threads themselves, whose rows may lie anywhere."""
    LAYOUT: gl.constexpr = row_major_layout(BUILD.block_n, gl.num_warps())
    y = pick(task.slice_id, ys)
    result = result.to(y.dtype.element_ty)
    m, m_mask = rows_of(task, problem, BUILD, gl.SliceLayout(1, LAYOUT))
    result = gl.convert_layout(result, LAYOUT)
    n = task.first_column // 16 * 16 + gl.arange(0, BUILD.block_n, gl.SliceLayout(0, LAYOUT))
    y_rows = y + m.to(gl.int64) * pick(task.slice_id, y_strides)
    mask = m_mask[:, None] & (n < pick(task.slice_id, problem.sizes))[None, :]
    gl.store(y_rows[:, None] + n[None, :], result, mask)


@gluon.jit
def _copy_out(
    result: gl.tensor, ys: gl.tuple, staged: gl.shared_memory_descriptor, task: Task
) -> None:
    """Store a block by the copy engine, while the next task begins."""
    y = pick_descriptor(task.slice_id, ys)
    result = result.to(staged.dtype)
    pieces = _split_columns(result) if result.shape[1] > staged.shape[1] else (result,)
    for piece in gl.static_range(len(pieces)):
        tma.store_wait(0)
        staged.store(pieces[piece])
        hopper.fence_async_shared()
        at = [task.first_row, task.first_column + piece * staged.shape[1]]
        tma.async_copy_shared_to_global(y, at, staged)


@gluon.jit
def _compute(
    shared: Shared,
    ys: gl.tuple,
    y_strides: gl.tuple,
    biases: gl.tuple,
    problem: Problem,
    adapters: Adapters,
    workspace: split_k.Workspace,
    BUILD: gl.constexpr,
) -> None:
    """Multiply and store each task that the loader announces."""
    M: gl.constexpr = shared.x.shape[1]
    N: gl.constexpr = shared.w.shape[1]
    FOLD: gl.constexpr = 64 // N if BUILD.transposed and N < 64 else 1
    if y_strides is None:
        staged = new_stages(ys[0], 1).index(0)
    num_letters, turn = 0, 0
    task, expand_steps = receive_task(shared.mailbox, num_letters)
    while task.num_rows > 0:
        num_letters += 1
        total = new_accumulator(FOLD * N, FOLD * M) if BUILD.transposed else new_accumulator(M, N)
        total = _multiply(total, shared, turn, task.num_steps, BUILD.block_k, BUILD.transposed)
        turn += task.num_steps
        if adapters is not None:
            total = _multiply(total, shared, turn, expand_steps, BUILD.block_r, BUILD.transposed)
            turn += expand_steps
        if BUILD.vectors:
            begin, end = receive(shared.mailbox, num_letters, 2)
            num_letters += 1
        else:
            begin, end = 0, 0
        tiles = Tiles(begin, end)
        block, part = task.index // BUILD.parts, task.index % BUILD.parts
        block_sum = _unfold(total, N, M) if FOLD > 1 else total
        places = _places(block_sum)
        if BUILD.parts == 1 or split_k.arrive(
            block_sum, places, workspace, block, part, BUILD.parts
        ):
            whole = (
                block_sum
                if BUILD.parts == 1
                else split_k.add_parts(places, workspace, block, BUILD.parts)
            )
            by_row = whole.permute((1, 0)) if BUILD.transposed else whole
            halves = _split_columns(by_row) if BUILD.halves > 1 else (by_row,)
            result = _add_vectors(
                halves[0], task.slice_id, task, tiles, biases, problem, adapters, BUILD
            )
            if BUILD.halves > 1:
                up = _add_vectors(halves[1], 1, task, tiles, biases, problem, adapters, BUILD)
                result = gl.fdiv(result, 1 + gl.exp(-result)) * up
            if y_strides is None:
                _copy_out(result, ys, staged, task)
            else:
                _store(result, ys, y_strides, task, problem, BUILD)
        task, expand_steps = receive_task(shared.mailbox, num_letters)
    if y_strides is None:
        tma.store_wait(0)
        staged._keep_alive()  # noqa: SLF001 (Gluon's own name)


@gluon.jit
def _places(total: gl.tensor) -> gl.tensor:
    """Each element's place in a row-major block."""
    LAYOUT: gl.constexpr = total.type.layout
    rows = gl.arange(0, total.shape[0], gl.SliceLayout(1, LAYOUT))
    return (
        rows[:, None] * total.shape[1]
        + gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    )


@gluon.jit(do_not_specialize=["rows", "num_tiles", "reads_ahead"])
def gemm_kernel(
    x: gl.tensor,
    w0: gl.tensor,
    w1: gl.tensor,
    w2: gl.tensor,
    y0: gl.tensor,
    y1: gl.tensor,
    y2: gl.tensor,
    y_strides: gl.tuple,
    biases: gl.tuple,
    sizes: gl.tuple,
    rows: gl.tensor,
    inputs: gl.tensor,
    expert_stride: gl.tensor,
    order: gl.tensor,
    offsets: gl.tensor,
    h: gl.tensor,
    b: gl.tensor,
    tile_tables: gl.tuple,
    spans: gl.tensor,
    scales: gl.tensor,
    width: gl.tensor,
    num_tiles: gl.tensor,
    table_stride: gl.tensor,
    b_stride: gl.tensor,
    handover: gl.tensor,
    reads_ahead: gl.tensor,
    workspace: split_k.Workspace,
    BUILD: gl.constexpr,
    STAGES: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """y_s = x w_s^T + bias_s + h_s B^T, or the SwiGLU of two such slices. Without h, no LoRA."""
    M: gl.constexpr = BUILD.block_m
    N: gl.constexpr = BUILD.block_n * BUILD.halves
    K: gl.constexpr = BUILD.block_k
    shared = Shared(
        new_mailbox(1),
        new_ring(STAGES, 2 if BUILD.experts else 1, 1),
        gl.allocate_shared_memory(w0.dtype, [STAGES, M, K], matrix_layout(K)),
        gl.allocate_shared_memory(w0.dtype, [STAGES, N, K], matrix_layout(K)),
    )
    hopper.fence_async_shared()
    problem = Problem(rows, inputs, sizes, expert_stride, order, offsets)
    if h is None:
        adapters: gl.constexpr = None
    else:
        adapters = Adapters(
            h, b, tile_tables, spans, scales, width, num_tiles, table_stride, b_stride
        )
    gl.warp_specialize(
        [
            (
                _compute,
                (shared, (y0, y1, y2), y_strides, biases, problem, adapters, workspace, BUILD),
            ),
            (load, (shared, x, (w0, w1, w2), problem, adapters, handover, reads_ahead, BUILD)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[LOADER_REGISTERS],
    )


def launch_gemm(
    gpu: Gpu,
    config: LinearConfig,
    ys: Sequence[Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lora: LoRAOperands | None,
    routes: Routes | None = None,
    *,
    reads_ahead: bool = True,
) -> None:
    """Write each slice's linear to `ys` or, for two weights and one y, their SwiGLU.

    With `routes`, each weight and bias starts at its slice of the first expert, and runs on through
    all the others. With `reads_ahead`, no kernel that may still be running has written a weight
    or the routes.
    """
    rows, inputs = len(ys[0]), x.shape[1]
    sizes = [y.shape[1] for y in ys]
    row_blocks = routes.most_blocks(config.block_m) if routes else triton.cdiv(rows, config.block_m)
    blocks = row_blocks * sum(triton.cdiv(size, config.block_n) for size in sizes)
    parts = config.parts if blocks <= MAX_COUNTERS else 1
    expand = expand_arguments(lora)
    build = Build(
        config.block_m, config.block_n, config.block_k, config.block_r, config.transposed, parts,
        halves=len(weights) // len(ys),
        vectors=bool(expand.pop("VECTORS")),
        experts=routes.experts if routes else 0,
        rows_per_x=rows // len(x),
        rows_per_span=rows // len(lora.spans) if routes and lora else 1,
        dependent=gpu.dependent_launch,
    )  # fmt: skip
    size = config.block_m * config.block_n * build.halves
    workspace = split_k.Workspace.allocate(x.device, blocks, parts, size) if parts > 1 else None
    outputs: Sequence[object] = ys
    y_strides = pad_slices([y.stride(0) for y in ys])
    if config.descriptors:
        outputs = [
            describe(y, config.block_m, min(config.block_n, 2**14 // config.block_m)) for y in ys
        ]
        y_strides = None
    tasks = blocks * parts
    threads = 32 * (config.warps + _LOADER_WARPS)
    wanted = size + 32 * (config.warps * 88 + _LOADER_WARPS * _LOADER_REGISTERS)
    launch(
        gemm_kernel, (triton.cdiv(tasks, triton.cdiv(tasks, gpu.processors)),), gpu,
        x if routes else describe(x, config.block_m, config.block_k),
        *pad_slices([describe(weight, config.block_n, 64) for weight in weights]),
        *pad_slices(outputs), y_strides, pad_slices(biases) if biases else None,
        (*sizes, *[0] * (MAX_SLICES - len(sizes))), rows, inputs,
        sum(sizes) * build.halves if routes else 0, *(routes or (None, None)),
        **expand, handover=Counters.of(x.device).handover if lora else None,
        reads_ahead=int(reads_ahead), workspace=workspace,
        BUILD=build, STAGES=config.stages, LOADER_REGISTERS=104 if config.warps > 4 else _LOADER_REGISTERS,
        num_warps=config.warps, maxnreg=min(wanted, _REGISTER_FILE) // threads // 8 * 8,
    )  # fmt: skip
