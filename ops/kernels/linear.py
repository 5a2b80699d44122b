"""The linear kernel: up to three GEMMs on one input, with expand as further steps along K."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import MAX_SLICES
from . import split_k
from .blocks import (
    OutputBlock,
    TileStorage,
    add_bias,
    add_lora,
    load_spans,
    own_tasks,
    pick,
    pick_descriptor,
    zeros,
)
from .counters import MAX_COUNTERS
from .gpu import Gpu, launch
from .operands import LoRAOperands, expand_arguments, pad_slices, with_row_stride
from .products import apply_scales, load_inputs, load_weights, multiply, multiply_by_warps
from .tuning import LinearConfig
from .widen import DENSE, Factors, QuantizedOperands, WeightRows, code_columns, codes_block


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
    factors: Factors,
    workspace: split_k.Workspace,
    VECTORS: tl.constexpr,
    ENCODING: tl.constexpr,
    PARTS: tl.constexpr,
    WARP_PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """y_s = x w_s^T + bias_s + h_s B^T. Without x, y_s += h_s B^T. Without h, no LoRA.

    With DESCRIPTORS, x, w and y are tensor descriptors. With both x and h, the kernel must be
    launched straight after its own shrink, which has waited for x and runs beside the base GEMM.
    With `factors`, w holds codes. PARTS programs share a block, and divide K between them.
    """
    if DEPENDENT and (x is None or h is None):
        tl.extra.cuda.gdc_wait()

    # No block of columns straddles two slices.
    end0 = tl.cdiv(sizes[0], BLOCK_N)
    end1 = end0 + tl.cdiv(sizes[1], BLOCK_N)
    column_blocks = end1 + tl.cdiv(sizes[2], BLOCK_N)
    row_blocks = tl.cdiv(tokens, BLOCK_M)

    first_task, end_task, task_step = own_tasks(row_blocks * column_blocks * PARTS, PERSISTENT)
    for task in range(first_task, end_task, task_step):
        block, part = task // PARTS, task % PARTS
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
        rows = WeightRows(slice_id, 0, n, outputs, inputs)
        k_start, k_stop = split_k.part_of_k(inputs, part, BLOCK_K, PARTS)

        if DESCRIPTORS:
            w = pick_descriptor(slice_id, (w0, w1, w2))
            for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
                x_block, w_block = x.load([m0, k0]), w.load([n0, code_columns(k0, w0.dtype)])
                total = multiply(total, x_block, w_block, k0, rows, factors, ENCODING, TRANSPOSED)
        else:
            y_block = pick(slice_id, (y0, y1, y2)) + m[:, None].to(tl.int64) * outputs + n[None, :]
            y_mask = (m < tokens)[:, None] & (n < outputs)[None, :]
            if x is None:
                total = tl.load(y_block, y_mask, 0.0).to(tl.float32)
            else:
                x_rows, w = x + m.to(tl.int64) * inputs, pick(slice_id, (w0, w1, w2))
                if WARP_PARTS > 1:
                    total = multiply_by_warps(
                        x_rows, m < tokens, w, n0, k_start, k_stop, rows, factors,
                        ENCODING, BLOCK_K, WARP_PARTS,
                    )  # fmt: skip
                else:
                    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
                        x_block = load_inputs(x_rows, m < tokens, k0, inputs, BLOCK_K)
                        w_block = load_weights(w, k0, rows, BLOCK_K)
                        total = multiply(
                            total, x_block, w_block, k0, rows, factors, ENCODING, TRANSPOSED
                        )

        if DEPENDENT:
            tl.extra.cuda.gdc_launch_dependents()
        total = apply_scales(total, m, m < tokens, rows, factors, ENCODING, TRANSPOSED)
        if biases is not None:
            has_bias = (n < outputs) & (part == 0)
            total = add_bias(total, pick(slice_id, biases) + n, has_bias, TRANSPOSED)
        if h is not None:
            total = add_lora(
                total, h + (slice_id * tokens + m).to(tl.int64) * width,
                OutputBlock(first_tile, end_tile, n, n < outputs),
                pick(slice_id, tile_tables),
                TileStorage(b, b_stride, scales, num_tiles, table_stride),
                BLOCK_R, EXPAND_STAGES, TRANSPOSED, VECTORS, SPARSE=False, DEPENDENT=DEPENDENT,
                part=part, PARTS=PARTS,
            )  # fmt: skip
        if PARTS == 1 or split_k.arrive(total, workspace, block, part, PARTS):
            whole = total if PARTS == 1 else split_k.add_parts(total, workspace, block, PARTS)
            result = whole.T if TRANSPOSED else whole
            if DESCRIPTORS:
                y = pick_descriptor(slice_id, (y0, y1, y2))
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
    quantized: QuantizedOperands = DENSE,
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
    parts = config.parts if blocks <= MAX_COUNTERS else 1
    workspace = None
    if parts > 1:
        size = config.block_m * config.block_n
        workspace = split_k.Workspace.allocate(ys[0].device, blocks, parts, size)
    tasks = blocks * parts
    launch(
        linear_kernel, (min(tasks, gpu.processors) if config.persistent else tasks,), gpu,
        slices([] if x is None else [with_row_stride(x)], config.block_m, config.block_k)[0],
        *slices(weights, *codes_block(config, weights[0])) if weights else slices(()),
        *slices(ys, config.block_m, config.block_n),
        pad_slices(biases) if biases else None, tuple(sizes), tokens, inputs,
        **expand_arguments(lora), **quantized.arguments, **config.constants,
        workspace=workspace, PARTS=parts, WARP_PARTS=config.warps if config.by_warps else 1,
        TRANSPOSED=config.transposed, DESCRIPTORS=config.descriptors, PERSISTENT=config.persistent,
    )  # fmt: skip
