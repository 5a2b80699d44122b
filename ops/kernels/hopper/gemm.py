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
from ..counters import Counters
from ..gpu import Gpu, launch
from ..operands import LoRAOperands, expand_arguments, pad_slices, with_row_stride
from ..tuning import LinearConfig
from .gemm_epilogue import copy_out, finish, store
from .gemm_loader import load
from .gemm_tasks import Adapters, Build, Problem, Shared, Tiles, receive_task
from .pipeline import (
    describe,
    matrix_layout,
    new_accumulator,
    new_mailbox,
    new_ring,
    new_stages,
    receive,
    release,
    stage_of,
    view,
    wait_until_full,
)

_LOADER_WARPS = 4
_MOST_STAGED = 2**14
"""Elements of the output that wait in shared memory for the copy engine."""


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
    """Add up the [N, M] blocks on the diagonal of a folded product."""
    FOLD: gl.constexpr = total.shape[0] // N
    n = gl.arange(0, FOLD * N, gl.SliceLayout(1, total.type.layout))[:, None]
    m = gl.arange(0, FOLD * M, gl.SliceLayout(0, total.type.layout))[None, :]
    blocks = gl.where(n // N == m // M, total, 0.0).reshape([FOLD, N, FOLD, M])
    layout: gl.constexpr = gl.BlockedLayout([2, 1], [4, 8], [4, 1], [0, 1])
    return gl.convert_layout(gl.sum(gl.sum(blocks, 2), 0), layout)


@gluon.jit
def _compute(
    shared: Shared,
    ys: gl.tuple,
    y_strides: gl.tuple,
    biases: gl.tuple,
    problem: Problem,
    adapters: Adapters,
    BUILD: gl.constexpr,
) -> None:
    """Multiply and store each task that the loader announces. Without strides, ys are descriptors.

    Tensor cores take 64 rows at once, but a narrow weight needs smaller blocks to keep every
    processor busy. So such a block is *folded*: panels that follow each other along K are stacked.
    """
    M: gl.constexpr = shared.x.shape[1]
    N: gl.constexpr = shared.w.shape[1]
    FOLD: gl.constexpr = 64 // N if BUILD.transposed and N < 64 else 1
    if y_strides is None:
        staged = new_stages(ys[0], 1).index(0)
    num_steps = gl.cdiv(problem.inputs, BUILD.block_k)
    num_letters, turn = 1, 0
    task, expand_steps = receive_task(shared.mailbox, 0)
    while task.num_rows > 0:
        total = new_accumulator(FOLD * N, FOLD * M) if BUILD.transposed else new_accumulator(M, N)
        total = _multiply(total, shared, turn, num_steps, BUILD.block_k, BUILD.transposed)
        if adapters is not None:
            total = _multiply(
                total, shared, turn + num_steps, expand_steps, BUILD.block_r, BUILD.transposed
            )
        turn += num_steps + expand_steps
        begin, end = receive(shared.mailbox, num_letters, 2) if BUILD.vectors else (0, 0)
        num_letters += BUILD.vectors

        unfolded = _unfold(total, N, M) if FOLD > 1 else total
        by_row = unfolded.permute((1, 0)) if BUILD.transposed else unfolded
        result = finish(by_row, task, Tiles(begin, end), biases, problem, adapters, BUILD)
        if y_strides is None:
            copy_out(result, ys, staged, task)
        else:
            store(result, ys, y_strides, task, problem, BUILD)
        task, expand_steps = receive_task(shared.mailbox, num_letters)
        num_letters += 1
    if y_strides is None:
        tma.store_wait(0)
        staged._keep_alive()  # noqa: SLF001 (Gluon's own name)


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
                (shared, (y0, y1, y2), y_strides, biases, problem, adapters, BUILD),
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
    reads_ahead: bool = False,
) -> None:
    """Write each slice's linear to `ys` or, for two weights and one y, their SwiGLU.

    With `routes`, each weight and bias starts at its slice of the first expert, and runs on through
    all the others. With `reads_ahead`, no kernel that may still be running writes any operand
    but x.
    """
    rows = len(ys[0])
    sizes = [y.shape[1] for y in ys]
    expand = expand_arguments(lora)
    build = Build(
        config.block_m, config.block_n, config.block_k, config.block_r, config.transposed,
        halves=len(weights) // len(ys),
        vectors=bool(expand.pop("VECTORS")),
        experts=routes.experts if routes else 0,
        rows_per_x=rows // len(x),
        rows_per_span=rows // len(lora.spans) if routes and lora else 1,
        dependent=gpu.dependent_launch,
    )  # fmt: skip
    if config.descriptors:
        columns = min(config.block_n, _MOST_STAGED // config.block_m)
        outputs = (*pad_slices([describe(y, config.block_m, columns) for y in ys]), None)
    else:
        outputs = (*pad_slices(ys), pad_slices([y.stride(0) for y in ys]))
    row_blocks = routes.most_blocks(config.block_m) if routes else triton.cdiv(rows, config.block_m)
    tasks = row_blocks * sum(triton.cdiv(size, config.block_n) for size in sizes)
    # No more programs than it takes to finish in the fewest turns.
    programs = triton.cdiv(tasks, triton.cdiv(tasks, gpu.processors))
    launch(
        gemm_kernel, (programs,), gpu,
        x if routes else describe(with_row_stride(x), config.block_m, config.block_k),
        *pad_slices([describe(weight, config.block_n, 64) for weight in weights]),
        *outputs, pad_slices(biases) if biases else None,
        (*sizes, *[0] * (MAX_SLICES - len(sizes))), rows, x.shape[1],
        sum(sizes) * build.halves if routes else 0, *(routes or (None, None)), **expand,
        handover=Counters.of(x.device).handover if lora else None, reads_ahead=int(reads_ahead),
        BUILD=build, STAGES=config.stages, num_warps=config.warps,
        **_registers(build, config.warps),
    )  # fmt: skip


def _registers(build: Build, warps: int) -> dict[str, int]:
    """A thread's registers, in the loader and on average. What is left lets a shrink run beside."""
    register_file, working = 2**16, 88
    threads = 32 * (warps + _LOADER_WARPS)
    wanted = build.block_m * build.block_n * build.halves + threads * working
    return {
        "LOADER_REGISTERS": working if warps == 4 else 104,
        "maxnreg": min(wanted, register_file) // threads // 8 * 8,
    }
