"""Runs a few tokens through a model, and records what its code really does."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from ...errors import UnsupportedModelError
from ...kv_cache.spec import StateSpec
from ..apply_lora import is_cast, reads_no_values
from ..binding import quantized_weight_of
from ..spec import Routing
from . import internals
from .attention import AttentionCall, dispatch
from .experts import Experts, is_experts
from .mixers import RecurrentMode, RecurrentOp

_OBSERVING: Final = "compiled_lora_probe"

MaskRule: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Whether a query sees a key, from the batch's, the head's, the query's and the key's index."""


class LinearCall(NamedTuple):
    """One use of a weight in a linear."""

    num_rows: int
    is_transposed: bool
    """Whether the weight is [inputs, outputs]."""


@dataclass
class Observation:
    """What one run of a model has shown."""

    hidden_states: Tensor = field(default_factory=lambda: torch.empty(0))
    attention_calls: list[AttentionCall] = field(default_factory=list)
    linears: dict[Tensor, LinearCall] = field(default_factory=dict)
    """By their weight."""
    input_shapes: dict[nn.Module, torch.Size] = field(default_factory=dict)
    """Of each module's first argument."""
    routings: set[Routing] = field(default_factory=set)
    picks_top_k: bool = False
    """Whether it chose the largest of some scores, as a router does."""
    states: dict[nn.Module, list[StateSpec]] = field(default_factory=dict)
    """Of each mixer's recurrent ops."""

    def attend(self, call: AttentionCall) -> Tensor:
        self.attention_calls.append(call)
        batch_size, num_heads, num_rows, _ = call.query.shape
        return call.query.new_zeros(batch_size, num_rows, num_heads, call.value.shape[-1])


def observe(
    model: PreTrainedModel, token_ids: list[int], positions: list[int] | None
) -> Observation:
    """`observe_call`, for a text."""
    input_ids = torch.tensor([token_ids], device=model.device)
    position_ids = None if positions is None else torch.tensor([positions], device=model.device)
    return observe_call(model, {"input_ids": input_ids, "position_ids": position_ids})


def observe_call(model: PreTrainedModel, arguments: Mapping[str, object]) -> Observation:
    """Run the body. No kernel is built: attention gives zeros, experts and mixers their input."""
    seen = Observation()
    with _instrumented(model, seen), _RecordCalls(seen), running_model_code():
        output = model.base_model(**{**arguments, "use_cache": False}, engine_attention=seen)
        batch = output[0]
    seen.hidden_states = batch[0]
    return seen


def recording_masks(config: PreTrainedConfig) -> contextlib.AbstractContextManager[None]:
    """Have the masks that are made for this config in the block keep their rules, for `rule_of`."""
    return internals.using_attention(config, _OBSERVING)


@contextlib.contextmanager
def running_model_code() -> Iterator[None]:
    """Take a failure of the model's own code, called as we call it, to mean that it is unsupported.

    Keep all work of ours but its recording out of the block, lest the model be blamed for it.
    """
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError, UnsupportedModelError):
        raise
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
        reason = f"its code does not take a step's rows as one sequence without a cache ({error})"
        raise UnsupportedModelError(reason) from error


def rule_of(mask: object) -> MaskRule | None:
    """An observed mask's rule, if transformers' masking made it and the model at most sliced it."""
    return getattr(getattr(mask, "_base", None), "rule", None) or getattr(mask, "rule", None)


def _mask_with_rule(*, mask_function: MaskRule, **_: object) -> Tensor:
    mask = torch.zeros(1, 1, 1, 1)
    mask.rule = mask_function  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(_OBSERVING, dispatch)
AttentionMaskInterface.register(_OBSERVING, _mask_with_rule)


class _RecordCalls(RecurrentMode):
    """Notes each recurrent op, and each weight of an `F.linear` or of a `Conv1D`'s `addmm`."""

    def __init__(self, seen: Observation) -> None:
        super().__init__()
        self._seen = seen
        self._upcast_from: dict[Tensor, Tensor] = {}

    def run(self, op: RecurrentOp, args: tuple[Any, ...], mixer: nn.Module, index: int) -> None:
        states = self._seen.states.setdefault(mixer, [])
        if index != len(states):
            raise UnsupportedModelError("it runs one recurrent layer several times")
        if op is torch.ops.compiled_lora.causal_conv.default:
            out, values, weight, *_ = args
            channels, width = weight.shape
            states.append(StateSpec((width - 1, channels), str(out.dtype).removeprefix("torch.")))
        else:
            out, _, keys, values, *_ = args
            states.append(StateSpec((*values.shape[1:], keys.shape[-1]), "float32"))
        out.copy_(values)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is F.linear and len(args) >= 2:
            x, weight, *_ = args
            weight = self._upcast_from.get(weight, weight)
            self._seen.linears[weight] = LinearCall(x.shape[:-1].numel(), is_transposed=False)
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            bias, x, weight = args
            if bias.dim() == 1:
                self._seen.linears[weight] = LinearCall(len(x), is_transposed=True)
        elif func in (torch.topk, Tensor.topk, F.one_hot):
            self._seen.picks_top_k = True
        values = args if reads_no_values(func) else tuple(map(_values_of, args))
        result = super().__torch_function__(func, types, values, kwargs)
        if is_cast(func) and isinstance(result, Tensor) and result.dtype == torch.float32:
            self._upcast_from[result] = args[0]
        return result


def _values_of(argument: object) -> object:
    """A quantised weight's values in place of its stand-in, by PyTorch, which builds no kernel."""
    weight = quantized_weight_of(argument)
    if weight is None or not isinstance(argument, Tensor):
        return argument
    return weight.dequantize().to(argument.dtype)


@contextlib.contextmanager
def _instrumented(model: PreTrainedModel, seen: Observation) -> Iterator[None]:
    def record_input(module: nn.Module, args: tuple[object, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            seen.input_shapes[module] = args[0].shape

    def record_routing(
        experts: Experts, hidden_states: Tensor, top_k_index: Tensor, *_: object, **__: object
    ) -> Tensor:
        seen.routings.add(Routing(len(experts.down_proj), top_k_index.shape[-1]))
        return hidden_states

    with contextlib.ExitStack() as undo:
        undo.enter_context(recording_masks(model.config))
        for module in model.modules():
            undo.enter_context(module.register_forward_pre_hook(record_input))
            if is_experts(module):
                vars(module)["forward"] = functools.partial(record_routing, module)
                undo.callback(delattr, module, "forward")
        yield
