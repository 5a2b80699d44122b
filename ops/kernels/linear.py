"""The linear kernel: up to three GEMMs on one input, with expand as further steps along K."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import MAX_SLICES
from .blocks import (
    OutputBlock,
    TileStorage,
    accumulate,
    add_bias,
    add_lora,
    load_spans,
    pick,
    zeros,
)
from .gpu import Gpu, launch
from .operands import LoRAOperands, expand_arguments, pad_slices
from .tuning import LinearConfig


@triton.jit
def _pick_descriptor(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """`pick`, by branching: `tl.where` takes no descriptors, and AMD's compiler no such branch."""
    if index == 0:
        chosen = options[0]
    elif index == 1:
        chosen = options[1]
    else:
        chosen = options[2]
    return chosen


@triton.jit(do_not_specialize=["tokens", "num_tiles"])
def linear_kernel(
    x: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    y0: tl.tensor,
    y1: tl.tensor,
    y2: tl.tensor,
    biases: tl.tuple,
    sizes: tl.tuple,
    tokens: tl.tensor,
    inputs: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    tile_tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    num_tiles: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    VECTORS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """y_s = x w_s^T + bias_s + h_s B^T. Without x, y_s += h_s B^T. Without h, no LoRA.

    With DESCRIPTORS, x, w and y are tensor descriptors. With both x and h, the kernel must be
    launched straight after its own shrink, which has waited for x and runs beside the base GEMM.
    """
    if DEPENDENT:
        if x is None or h is None:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    # No block of columns straddles two slices.
    end0 = tl.cdiv(sizes[0], BLOCK_N)
    end1 = end0 + tl.cdiv(sizes[1], BLOCK_N)
    column_blocks = end1 + tl.cdiv(sizes[2], BLOCK_N)
    row_blocks = tl.cdiv(tokens, BLOCK_M)

    for block in range(tl.program_id(0), row_blocks * column_blocks, tl.num_programs(0)):
        # Programs that run together share rows and weights through the L2 cache.
        row_block, column_block = tl.swizzle2d(
            block // column_blocks, block % column_blocks, row_blocks, column_blocks, 16
        )
        slice_id = (column_block >= end0).to(tl.int32) + (column_block >= end1).to(tl.int32)
        outputs = pick(slice_id, sizes)
        m0 = row_block * BLOCK_M
        n0 = (column_block - tl.where(slice_id == 2, end1, slice_id * end0)) * BLOCK_N
        m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
        if h is not None:
            first_tile, end_tile = load_spans(spans, m, m < tokens, num_tiles, width)
        total = zeros(BLOCK_M, BLOCK_N, TRANSPOSED)

        if DESCRIPTORS:
            w = _pick_descriptor(slice_id, (w0, w1, w2))
            for k0 in range(0, inputs, BLOCK_K):
                total = accumulate(total, x.load([m0, k0]), w.load([n0, k0]), TRANSPOSED)
        else:
            y_block = pick(slice_id, (y0, y1, y2)) + m[:, None].to(tl.int64) * outputs + n[None, :]
            y_mask = (m < tokens)[:, None] & (n < outputs)[None, :]
            if x is None:
                total = tl.load(y_block, y_mask, 0.0).to(tl.float32)
            else:
                k = tl.arange(0, BLOCK_K)[None, :]
                x_rows = x + m[:, None].to(tl.int64) * inputs + k
                w_rows = pick(slice_id, (w0, w1, w2)) + n[:, None].to(tl.int64) * inputs + k
                for k0 in range(0, inputs, BLOCK_K):
                    k_mask = k < inputs - k0
                    x_block = tl.load(x_rows + k0, k_mask & (m < tokens)[:, None], 0.0)
                    w_block = tl.load(w_rows + k0, k_mask & (n < outputs)[:, None], 0.0)
                    total = accumulate(total, x_block, w_block, TRANSPOSED)

        if biases is not None:
            total = add_bias(total, pick(slice_id, biases) + n, n < outputs, TRANSPOSED)
        if h is not None:
            total = add_lora(
                total, h + (slice_id * tokens + m).to(tl.int64) * width,
                OutputBlock(first_tile, end_tile, n, n < outputs),
                pick(slice_id, tile_tables),
                TileStorage(b, b_stride, scales, num_tiles, table_stride),
                BLOCK_R, EXPAND_STAGES, TRANSPOSED, VECTORS, SPARSE=False, DEPENDENT=DEPENDENT,
            )  # fmt: skip
        result = total.T if TRANSPOSED else total
        if DESCRIPTORS:
            y = _pick_descriptor(slice_id, (y0, y1, y2))
            y.store([m0, n0], result.to(y.dtype))
        else:
            tl.store(y_block, result.to(y0.dtype.element_ty), y_mask)


def launch_linear(
    gpu: Gpu,
    config: LinearConfig,
    ys: Sequence[Tensor],
    x: Tensor | None = None,
    weights: Sequence[Tensor] = (),
    biases: Sequence[Tensor] = (),
    lora: LoRAOperands | None = None,
) -> None:
    """Write each slice's linear to `ys`. Without x, only add the expand to what they hold."""

    def slices(
        tensors: Sequence[Tensor], *block: int
    ) -> Sequence[Tensor | TensorDescriptor | None]:
        if not tensors:
            return (None,) * MAX_SLICES
        if config.descriptors:
            return pad_slices([TensorDescriptor.from_tensor(t, list(block)) for t in tensors])
        return pad_slices(tensors)

    tokens = len(ys[0])
    inputs = 0 if x is None else x.shape[1]
    sizes = [y.shape[1] for y in ys]
    column_blocks = sum(triton.cdiv(size, config.block_n) for size in sizes)
    blocks = triton.cdiv(tokens, config.block_m) * column_blocks
    sizes += [0] * (MAX_SLICES - len(sizes))
    launch(
        linear_kernel, (min(blocks, gpu.processors) if config.persistent else blocks,), gpu,
        slices([] if x is None else [x], config.block_m, config.block_k)[0],
        *slices(weights, config.block_n, config.block_k),
        *slices(ys, config.block_m, config.block_n),
        pad_slices(biases) if biases else None, tuple(sizes), tokens, inputs,
        **expand_arguments(lora), **config.constants,
        TRANSPOSED=config.transposed, DESCRIPTORS=config.descriptors,
    )  # fmt: skip
