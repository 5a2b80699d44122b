"""Linears on quantised weights, which stay packed: each is widened as its GEMM reads it.

The ops take LoRA's arguments as `ops.lora` describes them, and also:

    x           [T, K], not quantised. Shrink always reads this.
    quantized_x The two results of `quantize_rows(x)`, for FP8 weights to be multiplied in FP8.
                If it is empty, the weights are widened to x's dtype instead.
    codes, row_scales, group_scales, zeros, group_size, table
                The weights: see `packed.PackedArguments`.
"""

from collections.abc import Sequence
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor

from . import lora_reference as reference
from .experts import for_each_expert
from .gemm import isolated_linear
from .layout import LoRA, QuantizedRows, Routes
from .packed import (
    FP8,
    FP8_MAX,
    MIN_ROW_SCALE,
    Packed,
    PackedArguments,
    dequantize,
    select_expert,
    select_outputs,
)

_CHUNK_VALUES: Final = 2**18
"""The PyTorch path widens about this many of a weight's values at a time, to stay in the cache."""


def has_fp8_arithmetic(device: torch.device) -> bool:
    """Whether a device's tensor cores multiply e4m3. AMD's gfx942 has a different FP8."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


@torch.library.custom_op("compiled_lora::quantize_rows", mutates_args=())
def quantize_rows(x: Tensor) -> list[Tensor]:
    """Round each row of x [T, K] to FP8, with a scale that takes its largest value to FP8's.

    Returns `QuantizedRows` as a list. Mutates nothing.
    """
    if x.is_cuda:
        from .kernels import quantize as kernels

        return list(kernels.quantize_rows(x.contiguous()))
    return list(round_rows(x))


def round_rows(x: Tensor) -> QuantizedRows:
    """The PyTorch path of `quantize_rows`."""
    rows = x.float().contiguous()
    scales = (rows.abs().amax(1) / FP8_MAX).clamp(min=MIN_ROW_SCALE)
    return QuantizedRows((rows / scales[:, None]).to(FP8), scales)


@torch.library.custom_op("compiled_lora::quantized_linear", mutates_args=())
def quantized_linear(
    x: Tensor,
    quantized_x: Sequence[Tensor],
    codes: Sequence[Tensor],
    row_scales: Sequence[Tensor],
    group_scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    group_size: int,
    table: Sequence[float],
    biases: Sequence[Tensor],
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
) -> list[Tensor]:
    """`fused_linear`, for quantised weights of one form. Mutates nothing."""
    weights = PackedArguments(codes, row_scales, group_scales, zeros, group_size, table).weights()
    rows = QuantizedRows.from_list(quantized_x)
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    if x.is_cuda:
        from .kernels import quantized as kernels

        return kernels.linear(x.contiguous(), rows, weights, biases, lora)
    return _linear(x, rows, weights, biases, lora)


@torch.library.custom_op("compiled_lora::quantized_swiglu", mutates_args=())
def quantized_swiglu(
    x: Tensor,
    quantized_x: Sequence[Tensor],
    codes: Sequence[Tensor],
    row_scales: Sequence[Tensor],
    group_scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    group_size: int,
    table: Sequence[float],
    biases: Sequence[Tensor],
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    quantizes: bool = False,
) -> list[Tensor]:
    """[silu(gate) * up], where gate, up = quantized_linear(...) of two like weights.

    With `quantizes`, the results of `quantize_rows` for it follow. Mutates nothing.
    """
    weights = PackedArguments(codes, row_scales, group_scales, zeros, group_size, table).weights()
    rows = QuantizedRows.from_list(quantized_x)
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    if x.is_cuda:
        from .kernels import quantized as kernels

        return kernels.swiglu(x.contiguous(), rows, weights, biases, lora, quantizes=quantizes)
    gate, up = _linear(x, rows, weights, biases, lora)
    y = F.silu(gate, inplace=True).mul_(up)
    return [y, *round_rows(y)] if quantizes else [y]


@torch.library.custom_op("compiled_lora::quantized_expert_linear", mutates_args=())
def quantized_expert_linear(
    x: Tensor,
    quantized_x: Sequence[Tensor],
    codes: Sequence[Tensor],
    row_scales: Sequence[Tensor],
    group_scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    group_size: int,
    table: Sequence[float],
    bias: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """`expert_linear`, for one quantised weight with an axis of experts. Mutates nothing."""
    (weight,) = PackedArguments(codes, row_scales, group_scales, zeros, group_size, table).weights()
    rows = QuantizedRows.from_list(quantized_x)
    routes = Routes(order, offsets)
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    if x.is_cuda:
        from .kernels import quantized as kernels

        return kernels.expert_linear(x.contiguous(), rows, weight, bias, routes, lora)
    operand = _operand(x, rows)

    def product(expert: int, own_rows: Tensor) -> Tensor:
        own_bias = None if bias is None else bias[expert]
        return _product(operand[own_rows], select_expert(weight, expert), own_bias).to(x.dtype)

    return for_each_expert(product, x, weight.codes.shape[1], routes, lora)


@torch.library.custom_op("compiled_lora::dequantize", mutates_args=())
def dequantized(
    codes: Sequence[Tensor],
    row_scales: Sequence[Tensor],
    group_scales: Sequence[Tensor],
    zeros: Sequence[Tensor],
    group_size: int,
    table: Sequence[float],
    inputs: int,
    dtype: torch.dtype,
) -> Tensor:
    """One weight's values, [..., N, inputs], for model code that reads them. Mutates nothing."""
    (weight,) = PackedArguments(codes, row_scales, group_scales, zeros, group_size, table).weights()
    if weight.codes.is_cuda:
        from .kernels import widen as kernels

        return kernels.dequantize(weight, inputs, dtype)
    return dequantize(weight, inputs).to(dtype).contiguous()


def _linear(
    x: Tensor,
    rows: QuantizedRows | None,
    weights: Sequence[Packed[Tensor]],
    biases: Sequence[Tensor],
    lora: LoRA | None,
) -> list[Tensor]:
    """The PyTorch path of `quantized_linear`."""
    operand = _operand(x, rows)
    outputs = [
        _product(operand, weight, biases[index] if biases else None).to(x.dtype)
        for index, weight in enumerate(weights)
    ]
    if lora:
        reference.add_lora(outputs, x, lora)
    return outputs


def _operand(x: Tensor, rows: QuantizedRows | None) -> Tensor:
    """What the weights are multiplied by, in float32, which a CPU multiplies fastest."""
    return rows.codes.float() * rows.scales[:, None] if rows else x.float()


def _product(x: Tensor, weight: Packed[Tensor], bias: Tensor | None) -> Tensor:
    outputs, inputs = len(weight.codes), x.shape[1]
    step = max(_CHUNK_VALUES // inputs, len(x), 1)
    chunks = (select_outputs(weight, slice(n, n + step)) for n in range(0, outputs, step))
    y = torch.cat([isolated_linear(x, dequantize(chunk, inputs)) for chunk in chunks], dim=1)
    return y if bias is None else y.add_(bias)


@quantize_rows.register_fake
def _(x: Tensor) -> list[Tensor]:
    return list(QuantizedRows.empty_for(x))


@quantized_linear.register_fake
def _(x: Tensor, _: object, codes: Sequence[Tensor], *__: object, **___: object) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in codes]


@quantized_swiglu.register_fake
def _(
    x: Tensor, _: object, codes: Sequence[Tensor], *__: object, quantizes: bool = False
) -> list[Tensor]:
    y = x.new_empty(x.shape[0], codes[0].shape[0])
    return [y, *QuantizedRows.empty_for(y)] if quantizes else [y]


@quantized_expert_linear.register_fake
def _(
    x: Tensor,
    quantized_x: object,
    codes: Sequence[Tensor],
    row_scales: object,
    group_scales: object,
    zeros: object,
    group_size: int,
    table: object,
    bias: object,
    order: Tensor,
    *_: object,
) -> Tensor:
    return x.new_empty(order.shape[0], codes[0].shape[1])


@dequantized.register_fake
def _(codes: Sequence[Tensor], *others: object) -> Tensor:
    *_, inputs, dtype = others
    assert isinstance(inputs, int)
    assert isinstance(dtype, torch.dtype)
    return codes[0].new_empty(*codes[0].shape[:-1], inputs, dtype=dtype)
