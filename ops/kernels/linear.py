"""The linear kernel: up to three GEMMs on one input, with expand as further steps along K."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import MAX_SLICES
from . import gpu as gpus
from .blocks import accumulate, add_bias, add_lora, load_spans, pick, zeros
from .shrink import Tiles, expand_arguments, padded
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


@triton.jit(do_not_specialize=["tokens", "capacity"])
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
    tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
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
        part = (column_block >= end0).to(tl.int32) + (column_block >= end1).to(tl.int32)
        outputs = pick(part, sizes)
        m0 = row_block * BLOCK_M
        n0 = (column_block - tl.where(part == 2, end1, part * end0)) * BLOCK_N
        m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
        if h is not None:
            first, last = load_spans(spans, m, m < tokens, capacity, width)
        total = zeros(BLOCK_M, BLOCK_N, TRANSPOSED)

        if DESCRIPTORS:
            w = _pick_descriptor(part, (w0, w1, w2))
            for done in range(0, inputs, BLOCK_K):
                total = accumulate(total, x.load([m0, done]), w.load([n0, done]), TRANSPOSED)
        else:
            y_block = pick(part, (y0, y1, y2)) + m[:, None].to(tl.int64) * outputs + n[None, :]
            present = (m < tokens)[:, None] & (n < outputs)[None, :]
            if x is None:
                total = tl.load(y_block, present, 0.0).to(tl.float32)
            else:
                k = tl.arange(0, BLOCK_K)[None, :]
                x_rows = x + m[:, None].to(tl.int64) * inputs + k
                w_rows = pick(part, (w0, w1, w2)) + n[:, None].to(tl.int64) * inputs + k
                for done in range(0, inputs, BLOCK_K):
                    inside = k < inputs - done
                    x_block = tl.load(x_rows + done, inside & (m < tokens)[:, None], 0.0)
                    w_block = tl.load(w_rows + done, inside & (n < outputs)[:, None], 0.0)
                    total = accumulate(total, x_block, w_block, TRANSPOSED)

        if biases is not None:
            total = add_bias(total, pick(part, biases) + n, n < outputs, TRANSPOSED)
        if h is not None:
            total = add_lora(
                total, h + (part * tokens + m).to(tl.int64) * width, first, last, n, n < outputs,
                pick(part, tables), (b, scales, capacity, table_stride, b_stride),
                BLOCK_R, EXPAND_STAGES, TRANSPOSED, VECTORS, False, DEPENDENT,
            )  # fmt: skip
        result = total.T if TRANSPOSED else total
        if DESCRIPTORS:
            y = _pick_descriptor(part, (y0, y1, y2))
            y.store([m0, n0], result.to(y.dtype))
        else:
            tl.store(y_block, result.to(y0.dtype.element_ty), present)


def launch_linear(
    gpu: gpus.Gpu,
    config: LinearConfig,
    ys: Sequence[Tensor],
    x: Tensor | None = None,
    weights: Sequence[Tensor] = (),
    biases: Sequence[Tensor] = (),
    tiles: Tiles | None = None,
) -> None:
    def operands(tensors: Sequence[Tensor], *block: int) -> tuple[Any, ...]:
        if not tensors:
            return (None,) * MAX_SLICES
        if config.descriptors:
            return padded([TensorDescriptor.from_tensor(t, list(block)) for t in tensors])
        return padded(tensors)

    tokens, sizes = len(ys[0]), [y.shape[1] for y in ys]
    blocks = triton.cdiv(tokens, config.block_m) * sum(
        triton.cdiv(size, config.block_n) for size in sizes
    )
    gpus.launch(
        linear_kernel, (min(blocks, gpu.processors) if config.persistent else blocks,), gpu,
        operands([] if x is None else [x], config.block_m, config.block_k)[0],
        *operands(weights, config.block_n, config.block_k),
        *operands(ys, config.block_m, config.block_n),
        padded(biases) if biases else None, (*sizes, *[0] * (MAX_SLICES - len(sizes))),
        tokens, 0 if x is None else x.shape[1], **expand_arguments(tiles), **config.constants,
        TRANSPOSED=config.transposed, DESCRIPTORS=config.descriptors,
    )  # fmt: skip
