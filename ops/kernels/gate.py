"""The gate GEMM for a few tokens: one launch, no tensor cores, a program for every few logits."""

import triton
import triton.language as tl
from torch import Tensor

from ..layout import LoRA
from . import gpu as gpus
from .tuning import LinearConfig


@triton.jit
def _products(
    x: tl.tensor, rows: tl.tensor, present: tl.tensor, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The dot product of x with each of the rows."""
    k, total = tl.arange(0, BLOCK_K)[None, :], tl.zeros(rows.shape, tl.float32)
    for done in tl.static_range(0, INPUTS, BLOCK_K):
        inside = k < INPUTS - done
        block = tl.load(rows[:, None] + done + k, inside & present[:, None], 0.0).to(tl.float32)
        total += tl.sum(block * tl.load(x + done + k, inside, 0.0).to(tl.float32), 1)
    return total


@triton.jit(do_not_specialize=["capacity"])
def gate_kernel(
    y: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    lora: tl.tuple,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    VECTORS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Few adapters touch a router, so a program whose row has one does the shrink for itself."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    row, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    x, present = x + row.to(tl.int64) * INPUTS, n < outputs
    if lora is not None:
        table, a, b, spans, scales = lora
        first = tl.maximum(tl.load(spans + 2 * row), 0)
        last = tl.minimum(tl.load(spans + 2 * row + 1), capacity)
    total = _products(x, w + n * INPUTS, present, INPUTS, BLOCK_K)
    if bias is not None:
        total += tl.load(bias + n, present, 0.0).to(tl.float32)
    if lora is not None:
        r = tl.arange(0, 16)
        for tile in range(first, last):
            entry = table + tile * table_stride
            if tl.load(entry) >= 0:
                a_rows = a + tl.multiple_of(tl.load(entry), 16) + r * INPUTS
                h = _products(x, a_rows, r < 16, INPUTS, BLOCK_K // 4) * tl.load(scales + tile)
                b_block = tl.load(
                    b + tl.load(entry + 1) + n[:, None] * b_stride + r, present[:, None], 0.0
                )
                total += tl.sum(b_block.to(tl.float32) * h[None, :], 1)
        for own in range(first, last if VECTORS else first):
            gain_at = tl.load(table + own * table_stride + 2)
            bias_at = tl.load(table + own * table_stride + 3)
            gain = tl.load(b + gain_at + n, present & (gain_at >= 0), 0.0).to(tl.float32)
            shift = tl.load(b + bias_at + n, present & (bias_at >= 0), 0.0).to(tl.float32)
            total += tl.load(scales + own) * (gain * total + shift)
    tl.store(y + row * outputs + n, total.to(y.dtype.element_ty), present)


def launch_gate(
    gpu: gpus.Gpu,
    config: LinearConfig,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora: LoRA | None,
) -> None:
    tensors, sizes = None, (0, 0, 0)
    if lora:
        (table,) = lora.tiles
        tensors = (table, lora.a, lora.b, lora.spans.contiguous(), lora.scales.contiguous())
        sizes = (len(lora.scales), table.stride(0), lora.b.shape[1])
    gpus.launch(
        gate_kernel, (triton.cdiv(len(weight), config.block_n), len(x)), gpu,
        y, x, weight, bias, tensors, *sizes, len(weight),
        INPUTS=x.shape[1], VECTORS=bool(lora and lora.tiles[0].shape[1] > 2),
        BLOCK_N=config.block_n, BLOCK_K=config.block_k, num_warps=config.warps,
    )  # fmt: skip
