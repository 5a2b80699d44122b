"""The causal convolution: a kernel that steps through short runs, and one for blocks of rows."""

import triton
import triton.language as tl
from torch import Tensor

from ..layout import PAGE_SIZE, Run, RunTables
from .columns import load_run, rows_of_block
from .gpu import Gpu, launch
from .operands import with_dense_rows

_DECODE_CHANNELS = 256
_PREFILL_CHANNELS = 32


@triton.jit
def _finish(
    y: tl.tensor, bias: tl.tensor, c: tl.tensor, mask: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + c, mask, 0.0).to(tl.float32)
    return y * tl.sigmoid(y) if SILU else y


@triton.jit
def conv_decode_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    saves: tl.tensor,
    runs: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One run's rows in turn, for some channels. Its history is read before the GEMM has ended."""
    run = load_run(runs, tl.program_id(1))
    c = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask = c < CHANNELS
    source = state + run.source_slot.to(tl.int64) * (WIDTH - 1) * CHANNELS + c
    history: tl.tuple = ()
    taps: tl.tuple = ()
    for j in tl.static_range(WIDTH):
        taps += (tl.load(weight + c * WIDTH + j, mask, 0.0).to(tl.float32),)
        if j < WIDTH - 1:
            history += (tl.load(source + j * CHANNELS, mask & (run.source_slot > 0), 0.0),)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    tl.debug_barrier()  # a save may overwrite the source
    for offset in range(run.num_rows):
        row = (run.first_row + offset).to(tl.int64)
        slot = tl.load(saves + row).to(tl.int64)
        window = history + (tl.load(x + row * X_STRIDE + c, mask, 0.0),)  # noqa: RUF005
        y = taps[0] * window[0].to(tl.float32)
        history = ()
        for j in tl.static_range(1, WIDTH):
            y += taps[j] * window[j].to(tl.float32)
            history += (window[j],)
            saved = state + (slot * (WIDTH - 1) + j - 1) * CHANNELS + c
            tl.store(saved, window[j], mask & (slot > 0))
        y = _finish(y, bias, c, mask, SILU)
        tl.store(out + row * CHANNELS + c, y.to(out.dtype.element_ty), mask)


@triton.jit
def _inputs_at(
    x: tl.tensor,
    history: tl.tensor,
    run: Run,
    offsets: tl.tensor,
    c: tl.tensor,
    mask: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The inputs at these offsets from a run's first row. Those before it are in its history."""
    own = x + (run.first_row + offsets).to(tl.int64) * X_STRIDE
    earlier = history + (offsets + WIDTH - 1) * CHANNELS
    values = tl.load(own + c, mask & (offsets >= 0), 0.0)
    if tl.min(offsets) < 0:
        remembered = tl.load(earlier + c, mask & (offsets < 0) & (run.source_slot > 0), 0.0)
        values = tl.where(offsets < 0, remembered, values)
    return values


@triton.jit
def conv_prefill_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    histories: tl.tensor,
    saves: tl.tensor,
    runs: tl.tensor,
    blocks: tl.tensor,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One block's rows, for some channels. `histories` holds a copy of each run's source."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    index = tl.load(blocks + tl.program_id(1))
    run = load_run(runs, index)
    offsets, is_row, last = rows_of_block(run, tl.program_id(1) - run.first_block, PAGE)
    history = histories + index * (WIDTH - 1) * CHANNELS
    c = (tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    mask = is_row[:, None] & (c < CHANNELS)
    y = tl.zeros((PAGE, BLOCK_C), tl.float32)
    for j in tl.static_range(WIDTH):
        at = offsets[:, None] - (WIDTH - 1) + j
        values = _inputs_at(x, history, run, at, c, mask, X_STRIDE, CHANNELS, WIDTH)
        y += tl.load(weight + c * WIDTH + j, c < CHANNELS, 0.0).to(tl.float32) * values
    y = _finish(y, bias, c, c < CHANNELS, SILU)
    rows = (run.first_row + offsets[:, None]).to(tl.int64)
    tl.store(out + rows * CHANNELS + c, y.to(out.dtype.element_ty), mask)

    slot = tl.load(saves + run.first_row + last).to(tl.int64)
    if slot > 0:
        kept = tl.arange(0, triton.next_power_of_2(WIDTH))[:, None]
        is_kept = (kept < WIDTH - 1) & (c < CHANNELS)
        newest = _inputs_at(
            x, history, run, last - (WIDTH - 2) + kept, c, is_kept, X_STRIDE, CHANNELS, WIDTH
        )
        tl.store(state + (slot * (WIDTH - 1) + kept) * CHANNELS + c, newest, is_kept)


def convolve(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    state: Tensor,
    tables: RunTables,
) -> None:
    """The GPU path of `causal_conv`."""
    gpu = Gpu.of(x.device)
    x = with_dense_rows(x)
    channels, width = weight.shape
    operands = (out, x, weight.contiguous(), bias, state)
    constants = {"X_STRIDE": x.stride(0), "CHANNELS": channels, "WIDTH": width, "SILU": silu}
    launch(
        conv_decode_kernel, (triton.cdiv(channels, _DECODE_CHANNELS), len(tables.decodes)), gpu,
        *operands, tables.saves, tables.decodes, **constants, BLOCK_C=_DECODE_CHANNELS,
    )  # fmt: skip
    if len(tables.prefills):
        # A run's last block may overwrite the source that its first has yet to read.
        histories = state.index_select(0, tables.prefills[:, Run._fields.index("source_slot")])
        launch(
            conv_prefill_kernel, (triton.cdiv(channels, _PREFILL_CHANNELS), len(tables.blocks)),
            gpu, *operands, histories, tables.saves, tables.prefills, tables.blocks,
            **constants, PAGE=PAGE_SIZE, BLOCK_C=_PREFILL_CHANNELS,
        )  # fmt: skip
