"""Finds the MLPs that would be wrong if each rank saw only its own inner features."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

_STATISTICS = {"mean", "std", "var", "sum", "norm", "rms_norm", "layer_norm", "softmax", "topk"}


def mixes_inner_features(module: nn.Module) -> bool:
    """Whether an MLP may look across its inner features, as Gemma 3n's does. It needs no values.

    transformers' plans for tensor parallelism divide those features all the same.
    """
    first = next((child for child in module.children() if isinstance(child, nn.Linear)), None)
    if first is None or len(inspect.signature(module.forward).parameters) != 1:
        return False
    try:
        with _ElementwiseOnly():
            module.forward(torch.zeros(1, 1, first.in_features))
    except (RuntimeError, ValueError):  # or else it could not be run, and so is not known
        return True
    return False


class _ElementwiseOnly(TorchFunctionMode):
    """Gives zeros for each linear, and raises at a statistic of a tensor."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is F.linear:
            x, weight, *_ = args
            return x.new_zeros(*x.shape[:-1], len(weight))
        if getattr(func, "__name__", "") in _STATISTICS:
            raise ValueError(f"it calls {func}")
        return func(*args, **(kwargs or {}))
