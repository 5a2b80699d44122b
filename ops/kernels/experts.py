"""The grouped GEMM: each routed pair times its expert's weight, with expand in the same kernel."""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..invariance import is_batch_invariant
from ..layout import LoRA, Routes
from . import in_order, tuning
from .blocks import (
    OutputBlock,
    TileStorage,
    add_bias,
    add_lora,
    expert_rows,
    load_spans,
    pick,
    zeros,
)
from .gpu import Gpu, launch
from .hopper.gemm import launch_gemm
from .operands import expand_arguments
from .products import apply_scales, load_inputs, load_weights, multiply
from .shrink import shrink_for_gemm
from .swiglu import activate
from .widen import DENSE, Factors, QuantizedOperands, WeightRows, code_columns, codes_block


@triton.jit(do_not_specialize=["pairs", "num_tiles"])
def experts_kernel(
    y: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    pairs: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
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
    VECTORS: tl.constexpr,
    ENCODING: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLICES: tl.constexpr,
    ROWS_PER_X: tl.constexpr,
    ROWS_PER_SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One block of one expert's pairs, times that expert's weight, with LoRA if there is an h.

    Each of the SLICES has `outputs` columns. As in `linear_kernel`, h implies a shrink ahead.
    """
    if DEPENDENT and h is None:
        tl.extra.cuda.gdc_wait()
    slice_blocks = tl.cdiv(outputs, BLOCK_N)
    block = tl.program_id(0) // (slice_blocks * SLICES)
    column_block = tl.program_id(0) % (slice_blocks * SLICES)
    m, m_mask, expert = expert_rows(block, order, offsets, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        # The first block always exists, and its wait holds the kernel until the shrink has ended.
        return
    slice_id = column_block // slice_blocks
    n0 = column_block % slice_blocks * BLOCK_N
    n = n0 + tl.arange(0, BLOCK_N)
    if h is not None:
        first_tile, end_tile = load_spans(spans, m // ROWS_PER_SPAN, m_mask, num_tiles, width)

    first_w_row = (expert * SLICES + slice_id) * outputs
    rows = WeightRows(0, expert, slice_id * outputs + n, SLICES * outputs, inputs)
    x_rows = x + (m // ROWS_PER_X).to(tl.int64) * inputs
    total = zeros(BLOCK_M, BLOCK_N, TRANSPOSED)
    for k0 in tl.range(0, inputs, BLOCK_K, num_stages=STAGES):
        x_block = load_inputs(x_rows, m_mask, k0, inputs, BLOCK_K)
        if DESCRIPTORS:
            w_block = w.load([first_w_row + n0, code_columns(k0, w.dtype)])
        else:
            w_block = load_weights(w, k0, rows, BLOCK_K)
        total = multiply(total, x_block, w_block, k0, rows, factors, ENCODING, TRANSPOSED)

    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    total = apply_scales(total, m // ROWS_PER_X, m_mask, rows, factors, ENCODING, TRANSPOSED)
    if bias is not None:
        total = add_bias(total, bias + first_w_row + n, n < outputs, TRANSPOSED)
    if h is not None:
        total = add_lora(
            total, h + (slice_id * pairs + m).to(tl.int64) * width,
            OutputBlock(first_tile, end_tile, expert * outputs + n, n < outputs),
            pick(slice_id, tile_tables),
            TileStorage(b, b_stride, scales, num_tiles, table_stride),
            BLOCK_R, EXPAND_STAGES, TRANSPOSED, VECTORS, SPARSE=True, DEPENDENT=DEPENDENT,
        )  # fmt: skip
    result = (total.T if TRANSPOSED else total).to(y.dtype.element_ty)
    y_rows = y + (m.to(tl.int64) * SLICES + slice_id)[:, None] * outputs
    tl.store(y_rows + n[None, :], result, m_mask[:, None] & (n < outputs)[None, :])


def _halved(config: tuning.LinearConfig) -> tuning.LinearConfig:
    """For a SwiGLU, whose block takes as many rows of the weight: half from each projection."""
    return dataclasses.replace(config, block_n=config.block_n // 2)


def expert_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes,
    lora: LoRA | None,
    form: tuning.Form = "dense",
    operand: Tensor | None = None,
    quantized: QuantizedOperands = DENSE,
    *,
    is_gated: bool = False,
    reads_ahead: bool = False,
) -> Tensor:
    """The GPU path of `ops.experts.expert_linear` and, if it `is_gated`, of `expert_swiglu`.

    In any other form, `weight` holds codes, and the GEMM takes `operand` for x.
    """
    gpu = Gpu.of(x.device)
    pairs = len(routes.order)
    experts, outputs, _ = weight.shape
    inputs = x.shape[1]
    rows = tuning.untuned("experts", form)
    if tuning.are_aligned(x, [weight], lora):
        rows = tuning.table(gpu, x.dtype, "experts", form)
    if is_batch_invariant():
        rows = in_order.settings(rows, "experts", form)
    settings = tuning.choose(rows, triton.cdiv(pairs, experts))
    config = settings.adapted if lora else settings.plain
    slices = len(lora.tile_tables) if lora else 1
    operands = shrink_for_gemm(gpu, settings, x, lora, routes, reads_ahead=reads_ahead)
    if config.hopper:
        y = x.new_empty(pairs, outputs // 2 if is_gated else outputs)
        starts = range(0, outputs, outputs // (2 if is_gated else slices))
        launch_gemm(
            gpu, _halved(config) if is_gated else config,
            [y] if is_gated else y.chunk(slices, dim=1), x,
            [weight.flatten(0, 1)[start:] for start in starts],
            [] if bias is None else [bias.flatten()[start:] for start in starts],
            operands, routes, reads_ahead=reads_ahead,
        )  # fmt: skip
        return y
    y = x.new_empty(pairs, outputs)
    w: Tensor | TensorDescriptor = weight
    if config.descriptors:
        w = TensorDescriptor.from_tensor(weight.flatten(0, 1), codes_block(config, weight))
    column_blocks = slices * triton.cdiv(outputs // slices, config.block_n)
    launch(
        experts_kernel, (routes.most_blocks(config.block_m) * column_blocks,), gpu,
        y, x if operand is None else operand, w, bias, *routes, pairs, inputs, outputs // slices,
        **expand_arguments(operands), **quantized.arguments, **config.constants,
        EXPERTS=experts, SLICES=slices,
        ROWS_PER_X=pairs // len(x), ROWS_PER_SPAN=pairs // len(lora.spans) if lora else 1,
        TRANSPOSED=config.transposed, DESCRIPTORS=config.descriptors,
    )  # fmt: skip
    return activate(gpu, *y.chunk(2, dim=1)) if is_gated else y
