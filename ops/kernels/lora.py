"""Chooses and launches the kernels of the dense linear ops."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..invariance import is_batch_invariant
from ..layout import MAX_SLICES, LoRA
from ..lora_reference import base_outputs
from . import in_order, tuning
from .gate import launch_gate
from .gpu import Gpu
from .hopper.gemm import launch_gemm
from .linear import launch_linear
from .operands import LoRAOperands
from .shrink import shrink, shrink_for_gemm
from .swiglu import activate, launch_swiglu


def shrink_into(h: Tensor, x: Tensor, lora: LoRA) -> None:
    """The GPU path of `lora_shrink`."""
    config = _untuned_settings(len(x)).shrink
    shrink(Gpu.of(x.device), config, x, LoRAOperands.of(lora, h[None]))


def expand_into(y: Tensor, h: Tensor, lora: LoRA) -> None:
    """The GPU path of `lora_expand`, in place."""
    # With no GEMM before it, the expand is batch invariant as it is.
    config = tuning.choose(tuning.untuned("linear"), len(y)).adapted
    launch_linear(Gpu.of(y.device), config, [y], lora=LoRAOperands.of(lora, h[None]))


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lora: LoRA | None,
    op: tuning.Op = "linear",
    out_dtype: torch.dtype | None = None,
    *,
    reads_ahead: bool = False,
) -> list[Tensor]:
    """The GPU path of `fused_linear` and `gate_gemm`, with the settings in `op`'s table."""
    gpu = Gpu.of(x.device)
    settings = choose_settings(gpu, op, x, weights, biases, "dense", lora)
    config = settings.adapted if lora else settings.plain
    if config.gemv:
        y = x.new_empty(len(x), len(weights[0]), dtype=out_dtype)
        launch_gate(gpu, config, y, x, weights[0], biases[0] if biases else None, lora)
        return [y]
    if config.fused:
        ys = [x.new_empty(len(x), len(weight), dtype=out_dtype) for weight in weights]
        operands = shrink_for_gemm(gpu, settings, x, lora, reads_ahead=reads_ahead)
        if config.hopper:
            launch_gemm(gpu, config, ys, x, weights, biases, operands, reads_ahead=reads_ahead)
        else:
            launch_linear(gpu, config, ys, x, weights, biases, operands)
        return ys
    if not lora:
        return base_outputs(x, weights, biases, out_dtype)
    operands = LoRAOperands.of(lora, x.new_empty(len(weights), len(x), lora.width))
    # The library's GEMM cannot be launched as a dependent, so shrink overlaps it from a stream.
    main = torch.cuda.current_stream(x.device)
    side = _side_stream(x.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        shrink(gpu, settings.shrink, x, operands)
    ys = base_outputs(x, weights, biases, out_dtype)
    main.wait_stream(side)
    launch_linear(gpu, config, ys, lora=operands)
    return ys


def swiglu(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lora: LoRA | None,
    *,
    reads_ahead: bool = False,
) -> Tensor:
    """The GPU path of `fused_swiglu`."""
    gpu = Gpu.of(x.device)
    settings = choose_settings(gpu, "swiglu", x, weights, biases, "dense", lora)
    config = settings.adapted if lora else settings.plain
    if not config.fused:
        return activate(gpu, *linear(x, weights, biases, lora, reads_ahead=reads_ahead))
    y = x.new_empty(len(x), len(weights[0]))
    operands = shrink_for_gemm(gpu, settings, x, lora, reads_ahead=reads_ahead)
    if config.hopper:
        launch_gemm(gpu, config, [y], x, weights, biases, operands, reads_ahead=reads_ahead)
    else:
        launch_swiglu(gpu, config, y, x, weights, biases, operands)
    return y


def choose_settings(
    gpu: Gpu,
    op: tuning.Op,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    form: tuning.Form,
    lora: LoRA | None,
) -> tuning.Tuning:
    """The settings for one call of a linear that has no experts."""
    if not 0 < len(weights) <= MAX_SLICES:
        raise ValueError(f"a fused linear takes 1 to {MAX_SLICES} weights, not {len(weights)}")
    if not (len(x) and tuning.are_aligned(x, weights, lora)):
        return _untuned_settings(len(x), op, form)
    outputs = map(len, weights)
    rows = tuned_rows(gpu, op, form, x.dtype, is_batch_invariant(), bool(biases), *outputs)
    return tuning.choose(rows, len(x))


@functools.cache
def tuned_rows(
    gpu: Gpu,
    op: tuning.Op,
    form: tuning.Form,
    dtype: torch.dtype,
    is_invariant: bool,
    has_bias: bool,
    *outputs: int,
) -> Sequence[tuning.Tuning]:
    """A linear's settings for each number of tokens: worked out once, not on each call."""
    rows = tuning.untuned(op, form)
    if not any(size % 8 for size in outputs):
        rows = tuning.for_width(tuning.table(gpu, dtype, op, form), sum(outputs))
    return in_order.settings(tuple(rows), op, form, has_bias) if is_invariant else rows


def _untuned_settings(
    tokens: int, op: tuning.Op = "linear", form: tuning.Form = "dense"
) -> tuning.Tuning:
    rows = tuning.untuned(op, form)
    return tuning.choose(
        in_order.settings(rows, op, form) if is_batch_invariant() else rows, tokens
    )


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
