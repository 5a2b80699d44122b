"""Rounds activations to FP8, with a scale for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import packed
from ..layout import QuantizedRows
from .blocks import apply_gate
from .fp8 import narrow_to_e4m3
from .gpu import Gpu, launch


@triton.jit
def store_quantized(
    row: tl.tensor, values: tl.tensor, out: QuantizedRows, WIDTH: tl.constexpr
) -> None:
    """Round and store a whole row, whose `values` are 0 past its width."""
    n = tl.arange(0, values.shape[0])
    values = values.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / packed.FP8_MAX, packed.MIN_ROW_SCALE)
    codes = narrow_to_e4m3(values * (1 / scale))
    tl.store(out.codes + row.to(tl.int64) * WIDTH + n, codes, n < WIDTH)
    tl.store(out.scales + row, scale)


@triton.jit
def quantize_kernel(
    x: tl.tensor, up: tl.tensor, out: QuantizedRows, WIDTH: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """Quantise one row of x, which a program holds whole. With `up`, first x = silu(x) * up."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0)
    n = tl.arange(0, triton.next_power_of_2(WIDTH))
    elements = row.to(tl.int64) * WIDTH + n
    values = tl.load(x + elements, n < WIDTH, 0.0)
    if up is not None:
        gate = values.to(tl.float32)
        product = apply_gate(gate, tl.load(up + elements, n < WIDTH, 0.0).to(tl.float32))
        values = product.to(x.dtype.element_ty)
        tl.store(x + elements, values, n < WIDTH)
    store_quantized(row, values, out, WIDTH)


def as_operand(rows: QuantizedRows) -> QuantizedRows:
    """As `store_quantized` takes them: bytes, which Triton has on every GPU."""
    return rows._replace(codes=rows.codes.view(torch.uint8))


def quantize_rows(x: Tensor, up: Tensor | None = None) -> QuantizedRows:
    """The GPU path of `ops.quantized.quantize_rows`. With `up`, x first becomes silu(x) * up."""
    tokens, width = x.shape
    out = QuantizedRows.empty_for(x)
    warps = min(max(triton.next_power_of_2(width) // 512, 4), 16)
    operands = (x, up, as_operand(out))
    launch(quantize_kernel, (tokens,), Gpu.of(x.device), *operands, WIDTH=width, num_warps=warps)
    return out
