"""The grouped GEMM: each routed pair times its expert's weight, with expand in the same kernel."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import LoRA, Routes
from . import gpu as gpus
from . import tuning
from .blocks import accumulate, add_bias, add_lora, expert_rows, load_spans, pick, zeros
from .lora import with_buffer
from .shrink import expand_arguments, shrink


@triton.jit(do_not_specialize=["pairs", "capacity"])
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
    tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    VECTORS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLICES: tl.constexpr,
    ROWS_PER_X: tl.constexpr,
    ROWS_PER_SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each of the SLICES has `outputs` columns. As in `linear_kernel`, h implies a shrink ahead."""
    if DEPENDENT:
        if h is None:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    each = tl.cdiv(outputs, BLOCK_N)
    block, column_block = tl.program_id(0) // (each * SLICES), tl.program_id(0) % (each * SLICES)
    m, exists, expert = expert_rows(block, order, offsets, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        # The first block always exists, and its wait holds the kernel until the shrink has ended.
        return
    part, n0 = column_block // each, column_block % each * BLOCK_N
    n, k = n0 + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    if h is not None:
        first, last = load_spans(spans, m // ROWS_PER_SPAN, exists, capacity, width)

    skipped = (expert * SLICES + part) * outputs
    x_rows = x + (m // ROWS_PER_X)[:, None].to(tl.int64) * inputs + k
    total = zeros(BLOCK_M, BLOCK_N, TRANSPOSED)
    for done in range(0, inputs, BLOCK_K):
        inside = k < inputs - done
        x_block = tl.load(x_rows + done, inside & exists[:, None], 0.0)
        if DESCRIPTORS:
            w_block = w.load([skipped + n0, done])
        else:
            w_rows = w + (skipped + n)[:, None].to(tl.int64) * inputs + k
            w_block = tl.load(w_rows + done, inside & (n < outputs)[:, None], 0.0)
        total = accumulate(total, x_block, w_block, TRANSPOSED)

    if bias is not None:
        total = add_bias(total, bias + skipped + n, n < outputs, TRANSPOSED)
    if h is not None:
        total = add_lora(
            total, h + (part * pairs + m).to(tl.int64) * width, first, last,
            expert * outputs + n, n < outputs,
            pick(part, tables), (b, scales, capacity, table_stride, b_stride),
            BLOCK_R, EXPAND_STAGES, TRANSPOSED, VECTORS, True, DEPENDENT,
        )  # fmt: skip
    result = (total.T if TRANSPOSED else total).to(y.dtype.element_ty)
    y_rows = y + (m.to(tl.int64) * SLICES + part)[:, None] * outputs
    tl.store(y_rows + n[None, :], result, exists[:, None] & (n < outputs)[None, :])


def expert_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, routes: Routes, lora: LoRA | None
) -> Tensor:
    gpu, pairs, (experts, outputs, inputs) = (
        gpus.describe(x.device),
        len(routes.order),
        weight.shape,
    )
    rows = tuning.UNTUNED["experts"] if inputs % 8 else tuning.table(gpu, x.dtype, "experts")
    settings = tuning.choose(rows, triton.cdiv(pairs, experts))
    config = settings.adapted if lora else settings.plain
    y, slices = x.new_empty(pairs, outputs), len(lora.tiles) if lora else 1
    tiles = with_buffer(lora, x.new_empty(slices, pairs, lora.width)) if lora else None
    if tiles:
        shrink(gpu, settings.shrink, x, tiles, routes)
    operand: object = weight
    if config.descriptors:
        operand = TensorDescriptor.from_tensor(
            weight.flatten(0, 1), [config.block_n, config.block_k]
        )
    column_blocks = slices * triton.cdiv(outputs // slices, config.block_n)
    gpus.launch(
        experts_kernel, (routes.most_blocks(config.block_m) * column_blocks,), gpu,
        y, x, operand, bias, *routes, pairs, inputs, outputs // slices,
        **expand_arguments(tiles), **config.constants,
        EXPERTS=experts, SLICES=slices,
        ROWS_PER_X=pairs // len(x), ROWS_PER_SPAN=pairs // len(lora.spans) if lora else 1,
        TRANSPOSED=config.transposed, DESCRIPTORS=config.descriptors,
    )  # fmt: skip
    return y
