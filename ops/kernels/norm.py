"""RMSNorm. It reads its weight while the GEMM ahead of it is still running."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..layout import NormWeight, QuantizedRows
from .columns import gain_column
from .gpu import Gpu, launch
from .quantize import as_operand, store_quantized


@triton.jit
def load_weight(
    weight: tl.tensor,
    overrides: tl.tuple,
    table_stride: tl.tensor,
    row: tl.tensor,
    n: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Elements n of a row's norm weight: its adapter's if that has one, else the model's."""
    values = tl.load(weight + n, mask, 0.0).to(tl.float32)
    if overrides is not None:
        tile_table, pool, norm_tiles = overrides
        tile = tl.load(norm_tiles + row) - 1
        start = tl.load(gain_column(tile_table + tile * table_stride), tile >= 0, -1)
        own = tl.load(pool + tl.multiple_of(start, 16) + n, mask & (start >= 0), 0.0)
        values = tl.where(start >= 0, own.to(tl.float32), values)
    return values


@triton.jit
def norm_kernel(
    outputs: tl.tuple,
    quantized: QuantizedRows,
    terms: tl.tuple,
    mixture: tl.tensor,
    weight: tl.tensor,
    overrides: tl.tuple,
    table_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    MIXED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`add_rms_norm` for one row, which a program holds whole."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    row = tl.program_id(0)
    n = tl.arange(0, triton.next_power_of_2(WIDTH))
    elements = row.to(tl.int64) * WIDTH + n
    mask = n < WIDTH
    gain = load_weight(weight, overrides, table_stride, row, n, mask) + offset
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    x = tl.load(terms[0] + elements, mask, 0.0).to(tl.float32)
    if len(terms) > 1:
        for each in tl.static_range(MIXED):
            pair = row.to(tl.int64) * MIXED + each
            term = tl.load(terms[1] + pair * WIDTH + n, mask, 0.0).to(tl.float32)
            x += term if mixture is None else term * tl.load(mixture + pair).to(tl.float32)
        tl.store(outputs[1] + elements, x.to(outputs[1].dtype.element_ty), mask)
    y = (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain).to(outputs[0].dtype.element_ty)
    tl.store(outputs[0] + elements, y, mask)
    if quantized is not None:
        store_quantized(row, y, quantized, WIDTH)


class WeightOperands(NamedTuple):
    """A `NormWeight` as `load_weight` takes it. The defaults stand for no norm."""

    base: Tensor | None = None
    overrides: tuple[Tensor, ...] | None = None
    table_stride: int = 0

    @classmethod
    def of(cls, weight: NormWeight[Tensor] | None) -> "WeightOperands":
        if weight is None:
            return cls()
        if weight.overrides is None:
            return cls(weight.base)
        return cls(weight.base, tuple(weight.overrides), weight.overrides.tile_table.stride(0))


def add_rms_norm(
    terms: Sequence[Tensor],
    weight: NormWeight[Tensor],
    eps: float,
    offset: float,
    quantizes: bool = False,
    mixture: Tensor | None = None,
) -> list[Tensor]:
    """The GPU path of `ops.norm.add_rms_norm`."""
    x = terms[0]
    width = x.shape[-1]
    outputs = [x.new_empty(x.shape) for _ in terms]
    rows = QuantizedRows.empty_for(x) if quantizes else None
    launch(
        norm_kernel, (x.numel() // width,), Gpu.of(x.device),
        tuple(outputs), rows and as_operand(rows), tuple(terms),
        None if mixture is None else mixture.contiguous(), *WeightOperands.of(weight), eps, offset,
        WIDTH=width, MIXED=1 if mixture is None else mixture.shape[1],
        num_warps=8 if width > 1024 else 4,
    )  # fmt: skip
    return [*outputs, *(rows or ())]
