"""Turns a model's operations on a quantised weight into the ops of `ops.quantized`."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from ..ops.packed import STRIPE, PackedArguments
from ..ops.quantized import dequantized, has_fp8_arithmetic, quantize_rows, quantized_linear
from .binding import binding_of
from .formats.quantized import QuantizedWeight

_T = TypeVar("_T")


def linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """`F.linear`, without adapters."""
    x = input if input.dim() == 2 else input.reshape(-1, input.shape[-1])
    if weight.input_order is not None:
        x = x.index_select(1, weight.input_order)
    y: Tensor = quantized_linear(*operands(x, weight), [] if bias is None else [bias], [])[0]
    return y if input.dim() == 2 else y.view(*input.shape[:-1], y.shape[-1])


def operands(x: Tensor, weight: QuantizedWeight) -> tuple[object, ...]:
    """The arguments with which each quantised linear starts: x, x in FP8, and the weight."""
    quantized_x = quantize_rows(x) if multiplies_in_fp8(weight, x.dtype, x.device) else []
    return x, quantized_x, *PackedArguments.of([weight.packed])


def multiplies_in_fp8(weight: QuantizedWeight, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a weight's inputs are rounded to FP8. In float32 they never are.

    Nor for groups shorter than a step of the GEMM, which scales each step's product as a whole.
    """
    is_possible = dtype.itemsize == 2 and weight.packed.group_size == STRIPE
    return weight.quantizes_inputs and is_possible and _has_fp8_arithmetic(device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_fp8_arithmetic(device: torch.device) -> bool:
    return has_fp8_arithmetic(device)


def values_of(argument: _T) -> _T:
    """A quantised weight's values in place of its stand-in, for any use other than in a linear."""
    binding = binding_of(argument)
    if binding is None or not isinstance(binding.weight, QuantizedWeight):
        return argument
    weight = binding.weight
    dtype = cast(Tensor, argument).dtype
    values = dequantized(*PackedArguments.of([weight.packed]), weight.in_features, dtype)
    return cast(_T, weight.as_parameter(values))
