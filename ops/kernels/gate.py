"""The gate GEMM for a few tokens: one launch, no tensor cores, a program for every few logits."""

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import LoRA, has_vector_columns
from .columns import a_column, b_column, bias_column, gain_column
from .gpu import Gpu, launch
from .tuning import LinearConfig


@triton.jit
def _products(
    x: tl.tensor, rows: tl.tensor, n_mask: tl.tensor, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The dot product of x with each of the rows."""
    k = tl.arange(0, BLOCK_K)[None, :]
    total = tl.zeros(rows.shape, tl.float32)
    for k0 in tl.static_range(0, INPUTS, BLOCK_K):
        k_mask = k < INPUTS - k0
        block = tl.load(rows[:, None] + k0 + k, k_mask & n_mask[:, None], 0.0).to(tl.float32)
        total += tl.sum(block * tl.load(x + k0 + k, k_mask, 0.0).to(tl.float32), 1)
    return total


@triton.jit(do_not_specialize=["num_tiles"])
def gate_kernel(
    y: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    lora: tl.tuple,
    num_tiles: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    VECTORS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """BLOCK_N logits of one row, with its bias and adapters.

    Few adapters touch a router, so a program whose row has one does the shrink for itself.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(1)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    x += row.to(tl.int64) * INPUTS
    n_mask = n < outputs
    if lora is not None:
        table, a, b, spans, scales = lora
        first_tile = tl.maximum(tl.load(spans + 2 * row), 0)
        end_tile = tl.minimum(tl.load(spans + 2 * row + 1), num_tiles)
    total = _products(x, w + n * INPUTS, n_mask, INPUTS, BLOCK_K)
    if bias is not None:
        total += tl.load(bias + n, n_mask, 0.0).to(tl.float32)
    if lora is not None:
        r = tl.arange(0, layout.TILE_RANK)
        for tile in range(first_tile, end_tile):
            entry = table + tile * table_stride
            if tl.load(a_column(entry)) >= 0:
                a_rows = a + tl.multiple_of(tl.load(a_column(entry)), 16) + r * INPUTS
                h = _products(x, a_rows, r < layout.TILE_RANK, INPUTS, BLOCK_K // 4)
                h *= tl.load(scales + tile)
                b_rows = b + tl.load(b_column(entry)) + n[:, None] * b_stride
                b_block = tl.load(b_rows + r, n_mask[:, None], 0.0)
                total += tl.sum(b_block.to(tl.float32) * h[None, :], 1)
        for vector_tile in range(first_tile, end_tile if VECTORS else first_tile):
            vector_entry = table + vector_tile * table_stride
            gain_at = tl.load(gain_column(vector_entry))
            bias_at = tl.load(bias_column(vector_entry))
            gain = tl.load(b + gain_at + n, n_mask & (gain_at >= 0), 0.0).to(tl.float32)
            shift = tl.load(b + bias_at + n, n_mask & (bias_at >= 0), 0.0).to(tl.float32)
            total += tl.load(scales + vector_tile) * (gain * total + shift)
    tl.store(y + row * outputs + n, total.to(y.dtype.element_ty), n_mask)


def launch_gate(
    gpu: Gpu,
    config: LinearConfig,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: LoRA | None,
) -> None:
    """Write x weight^T + bias, with adapters, to y."""
    tensors = None
    num_tiles = table_stride = b_stride = 0
    has_vectors = False
    if lora:
        (table,) = lora.tile_tables
        tensors = (table, lora.a, lora.b, lora.spans.contiguous(), lora.scales.contiguous())
        num_tiles = len(lora.scales)
        table_stride = table.stride(0)
        b_stride = lora.b.shape[1]
        has_vectors = has_vector_columns(table)
    launch(
        gate_kernel, (triton.cdiv(len(weight), config.block_n), len(x)), gpu,
        y, x, weight, bias, tensors, num_tiles, table_stride, b_stride, len(weight),
        INPUTS=x.shape[1], VECTORS=has_vectors,
        BLOCK_N=config.block_n, BLOCK_K=config.block_k, num_warps=config.warps,
    )  # fmt: skip
