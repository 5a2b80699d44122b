"""Applies adapters to the tower, which runs one image, and so one mix of adapters, at a time."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .hf.tower import Tower

ADAPTABLE_MODULES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)


class ModuleLoRA(NamedTuple):
    """One adapter's LoRA on one module, for its weight as `as_matrix` gives it."""

    a: Tensor
    b: Tensor
    """With PEFT's scale in it."""
    gain: Tensor | None = None
    """DoRA's: each output, but for its bias, grows by this fraction."""
    bias: Tensor | None = None


class TowerDeltas(NamedTuple):
    """What an adapter does to the tower and the connector."""

    lora: Mapping[str, ModuleLoRA] = {}
    """By the module's name."""
    replaced: Mapping[str, Tensor] = {}
    """By the name of the parameter or buffer."""


_Scaled: TypeAlias = Sequence[tuple[ModuleLoRA, float]]


def as_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """One of `ADAPTABLE_MODULES`' weights, as [outputs, inputs]."""
    return weight.T if isinstance(module, nn.Embedding) else weight.flatten(1)


def adaptable_shapes(tower: Tower) -> list[torch.Size]:
    """That of each weight that may have LoRA, as a matrix."""
    modules = (each for each in set(tower.modules.values()) if isinstance(each, ADAPTABLE_MODULES))
    return [as_matrix(module, module.weight).shape for module in modules]


@contextlib.contextmanager
def adapted(tower: Tower, mix: Sequence[tuple[TowerDeltas, float]]) -> Iterator[None]:
    """Have the tower run with these adapters, at these scales, in the block.

    As in PEFT, LoRA acts on a module's call, and not on a weight that other code reads directly.
    """
    by_module: dict[nn.Module, list[tuple[ModuleLoRA, float]]] = {}
    with contextlib.ExitStack() as undo:
        for deltas, scale in mix:
            for name, values in deltas.replaced.items():
                undo.enter_context(_holding(tower.tensors[name], values))
            for name, lora in deltas.lora.items():
                by_module.setdefault(tower.modules[name], []).append((lora, scale))
        for module, own in by_module.items():
            if isinstance(module, nn.Linear):
                vars(module)["forward"] = functools.partial(_linear, module, own)
            else:
                vars(module)["forward"] = functools.partial(_with_merged_weight, module, own)
            undo.callback(delattr, module, "forward")
        yield


@contextlib.contextmanager
def _holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    before = tensor.data
    tensor.data = values.to(tensor.dtype)
    try:
        yield
    finally:
        tensor.data = before


def _linear(module: nn.Linear, mix: _Scaled, x: Tensor) -> Tensor:
    y: Tensor = type(module).forward(module, x).contiguous()
    rows = y.view(-1, y.shape[-1])
    x = x.reshape(len(rows), -1)
    for lora, scale in mix:
        rows.addmm_(F.linear(x, lora.a.to(x.dtype)), lora.b.T.to(x.dtype), alpha=scale)
        if lora.gain is not None:
            rows.addcmul_(rows if module.bias is None else rows - module.bias, lora.gain)
        if lora.bias is not None:
            rows.add_(lora.bias, alpha=scale)
    return y


def _with_merged_weight(module: nn.Module, mix: _Scaled, x: Tensor) -> Tensor:
    """For the convolution or the table of positions that a tower starts with, which are small."""
    weight = module.get_parameter("weight")
    merged = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    matrix = as_matrix(module, merged)
    for lora, scale in mix:
        matrix.addmm_(lora.b.float(), lora.a.float(), alpha=scale)
        if lora.gain is not None:
            matrix *= 1 + lora.gain.float()[:, None]
    with _holding(weight, merged):
        y: Tensor = type(module).forward(module, x)
    for lora, scale in mix:
        if lora.bias is not None:  # a convolution's, whose outputs come before its places
            y.movedim(1, -1).add_(lora.bias, alpha=scale)
    return y
