"""Chooses and launches the kernels of the quantised linears. They are those of dense weights.

Shrink always reads ahead: only the engine has quantised weights, and its tables are a step's
inputs.
"""

from collections.abc import Sequence

from torch import Tensor

from ..layout import LoRA, QuantizedRows, Routes
from ..packed import FP8, STRIPE, Packed
from . import experts, tuning
from . import lora as dense
from .gpu import Gpu
from .linear import launch_linear
from .quantize import quantize_rows
from .shrink import shrink_for_gemm
from .swiglu import activate, launch_swiglu
from .widen import QuantizedOperands, as_bytes, dequantize


def linear(
    x: Tensor,
    rows: QuantizedRows | None,
    weights: Sequence[Packed[Tensor]],
    biases: Sequence[Tensor],
    lora: LoRA | None,
) -> list[Tensor]:
    """The GPU path of `quantized_linear`."""
    gpu = Gpu.of(x.device)
    operand, codes = _gemm_operands(x, rows, weights)
    form = form_of(weights[0], rows)
    settings = dense.choose_settings(gpu, "linear", x, codes, biases, form, lora)
    config = settings.adapted if lora else settings.plain
    if not config.fused:
        # With many rows, widening in the GEMM would repeat that work for each block of them.
        values = [dequantize(weight, x.shape[1], x.dtype) for weight in weights]
        return dense.linear(x, values, biases, lora)
    ys = [x.new_empty(len(x), len(weight)) for weight in codes]
    operands = shrink_for_gemm(gpu, settings, x, lora, reads_ahead=True)
    quantized = QuantizedOperands.of(weights, x.dtype, rows)
    launch_linear(gpu, config, ys, operand, codes, biases, operands, quantized)
    return ys


def swiglu(
    x: Tensor,
    rows: QuantizedRows | None,
    weights: Sequence[Packed[Tensor]],
    biases: Sequence[Tensor],
    lora: LoRA | None,
    *,
    quantizes: bool = False,
) -> list[Tensor]:
    """The GPU path of `quantized_swiglu`."""
    gpu = Gpu.of(x.device)
    operand, codes = _gemm_operands(x, rows, weights)
    form = form_of(weights[0], rows)
    settings = dense.choose_settings(gpu, "swiglu", x, codes, biases, form, lora)
    config = settings.adapted if lora else settings.plain
    if not config.fused:
        gate, up = linear(x, rows, weights, biases, lora)
        return [gate, *quantize_rows(gate, up)] if quantizes else [activate(gpu, gate, up)]
    y = x.new_empty(len(x), len(codes[0]))
    operands = shrink_for_gemm(gpu, settings, x, lora, reads_ahead=True)
    quantized = QuantizedOperands.of(weights, x.dtype, rows)
    launch_swiglu(gpu, config, y, operand, codes, biases, operands, quantized)
    return [y, *quantize_rows(y)] if quantizes else [y]


def expert_linear(
    x: Tensor,
    rows: QuantizedRows | None,
    weight: Packed[Tensor],
    bias: Tensor | None,
    routes: Routes,
    lora: LoRA | None,
) -> Tensor:
    """The GPU path of `quantized_expert_linear`."""
    operand, (codes,) = _gemm_operands(x, rows, [weight])
    quantized = QuantizedOperands.of([weight], x.dtype, rows)
    form = form_of(weight, rows)
    return experts.expert_linear(x, codes, bias, routes, lora, form, operand, quantized)


def form_of(weight: Packed[Tensor], rows: QuantizedRows | None) -> tuning.Form:
    """Which tables hold the settings for a weight."""
    if rows:
        return "fp8" if weight.group_scales is None else "fp8_blocks"
    if weight.codes.dtype == FP8:
        return "widened_fp8"
    return "int4" if weight.group_size == STRIPE and not weight.table else "any_4bit"


def _gemm_operands(
    x: Tensor, rows: QuantizedRows | None, weights: Sequence[Packed[Tensor]]
) -> tuple[Tensor, list[Tensor]]:
    """What the GEMM multiplies: FP8 on both sides, or x by codes that it widens."""
    if rows:
        return rows.codes, [weight.codes for weight in weights]
    return x, [as_bytes(weight.codes) for weight in weights]
