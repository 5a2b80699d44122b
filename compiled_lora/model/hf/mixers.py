"""Routes the model's recurrent layers to our ops.

transformers has no interface for them. A mixer calls functions of its own modelling file, which
are given no layer and no state. So our mixers take their class from a private copy of that file,
in which those functions are ours, and any other model in the process is left as it was.
"""

import functools
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2FN

from ...errors import UnsupportedModelError
from ...ops import recurrent  # noqa: F401 (registers the ops)
from ...ops.layout import RunTables
from ..binding import kv_cache_of

_ops = torch.ops.compiled_lora

RecurrentOp: TypeAlias = Callable[..., object]
"""One of the ops of `ops.recurrent`."""


def route_mixers(model: nn.Module) -> None:
    """Make each module with a convolution call our ops, if its file has functions that we know."""
    for module in model.modules():
        has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
        file = sys.modules[type(module).__module__]
        is_known = not _REPLACEMENTS.keys().isdisjoint(vars(file))
        if has_convolution and is_known:
            module.__class__ = _routed_class(file.__name__, type(module).__name__)


class RecurrentMode(TorchFunctionMode):
    """Completes each recurrent op that the model calls, which comes without a state or tables."""

    def run(self, op: RecurrentOp, args: tuple[Any, ...], mixer: nn.Module, index: int) -> None:
        """Do the work of a mixer's index-th op."""
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if _is_recurrent_op(func):
            return self.run(func, args, **(kwargs or {}))  # type: ignore[func-returns-value]
        return func(*args, **(kwargs or {}))


class StepStates(RecurrentMode):
    """One step's recurrent ops: each runs on its layer's state."""

    def __init__(self, tables: RunTables) -> None:
        super().__init__()
        self._tables = tables

    def run(self, op: RecurrentOp, args: tuple[Any, ...], mixer: nn.Module, index: int) -> None:
        op(*args, kv_cache_of(mixer).states[index], *self._tables)


class _InMixer(TorchFunctionMode):
    """Tells the `RecurrentMode` around it which mixer has called an op, and how many before."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self._mixer = mixer
        self._num_calls = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if _is_recurrent_op(func):
            self._num_calls += 1
            return func(*args, mixer=self._mixer, index=self._num_calls - 1)
        return func(*args, **(kwargs or {}))


def _is_recurrent_op(func: object) -> bool:
    return (
        func is _ops.causal_conv.default
        or func is _ops.gated_delta_rule.default
        or func is _ops.selective_scan.default
    )


@functools.cache
def _routed_class(file_name: str, class_name: str) -> type[nn.Module]:
    base: type[nn.Module] = getattr(_private_copy(file_name), class_name)
    # With the `kernels` package, a decorator would send its calls back to the original file.
    bare_forward = inspect.unwrap(base.forward)

    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        with _InMixer(self):
            return bare_forward(self, *args, **kwargs)

    return type(class_name, (base,), {"forward": forward, "__module__": __name__})


@functools.cache
def _private_copy(name: str) -> ModuleType:
    """A modelling file, imported a second time. Dynamo finds a function's globals by its name."""
    spec = importlib.util.spec_from_file_location(f"{name}_routed", sys.modules[name].__file__)
    assert spec is not None
    assert spec.loader is not None
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    vars(copy).update(_REPLACEMENTS)
    return copy


# These keep transformers' signatures, since it passes some arguments by keyword. Its own drop the
# keywords that they do not know, which are those that the model hands down to every layer.


def _causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    if dilation != 1:
        raise UnsupportedModelError("its convolution is dilated")
    x = _only_sequence(hidden_states).mT.to(weight.dtype)
    out = x.new_empty(x.shape)
    is_silu = activation in ("silu", "swish")
    _ops.causal_conv.default(out, x, weight, bias, is_silu)
    if activation is not None and not is_silu:
        out = ACT2FN[activation](out)
    return out.mT[None].to(hidden_states.dtype)


def _chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise UnsupportedModelError("its delta rule does not normalise queries and keys")
    v = _only_sequence(value)
    out = v.new_empty(v.shape)
    _ops.gated_delta_rule.default(out, query[0].to(v.dtype), key[0].to(v.dtype), v, g[0], beta[0])
    return out[None], None


def _mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: object,
) -> Tensor:
    x = _only_sequence(hidden_states)
    steps = dt[0].float() if dt_bias is None else dt[0].float() + dt_bias
    steps = (F.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
    out = x.new_empty(x.shape)
    _ops.selective_scan.default(out, C[0].to(x.dtype), B[0].to(x.dtype), x, steps * A, steps)
    return (out.float() if D is None else out.float() + D[:, None] * x.float())[None]


def _only_sequence(batch: Tensor) -> Tensor:
    if batch.shape[0] != 1:
        raise UnsupportedModelError(
            "a recurrent layer of it runs on several sequences for each one"
        )
    return batch[0]


_REPLACEMENTS = {
    "causal_conv1d_fn": _causal_conv1d_fn,
    "torch_chunk_gated_delta_rule": _chunk_gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_chunk_scan,
}
