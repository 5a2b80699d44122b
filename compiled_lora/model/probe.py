"""Runs a few tokens through a model, to learn what its code really does."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from .attention import dispatch
from .experts import is_experts

_PROBING: Final = "compiled_lora_probe"


class AttentionCall(NamedTuple):
    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    """With a `rule`, if transformers' masking made it and the model left it alone."""
    options: dict[str, Any]


@dataclass
class Observation:
    attention: list[AttentionCall] = field(default_factory=list)
    linears: dict[Tensor, tuple[int, bool]] = field(default_factory=dict)
    """For each linear's weight: the rows of its input, and whether it is kept as [K, N]."""
    inputs: dict[nn.Module, torch.Size] = field(default_factory=dict)
    """The shape of each module's first argument."""
    routing: set[tuple[int, int]] = field(default_factory=set)
    """For each kind of mixture: its experts, and how many of them a token takes."""
    hidden: Tensor = field(default_factory=lambda: torch.empty(0))


def _mask_with_rule(*, mask_function: Callable[..., Tensor], **_: object) -> Tensor:
    mask = torch.zeros(1, 1, 1, 1)
    mask.rule = mask_function  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(_PROBING, dispatch)
AttentionMaskInterface.register(_PROBING, _mask_with_rule)


class _WatchLinears(TorchFunctionMode):
    def __init__(self, seen: Observation) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and len(args) >= 2:
            self._seen.linears[args[1]] = (args[0].shape[:-1].numel(), False)
        elif func is torch.addmm and len(args) == 3 and not kwargs and args[0].dim() == 1:
            self._seen.linears[args[2]] = (len(args[1]), True)
        return func(*args, **(kwargs or {}))


def observe(model: Any, tokens: list[int], positions: list[int] | None) -> Observation:
    """Attention gives zeros and experts their input, so that none of our kernels is built."""
    seen = Observation()

    def attend(*call: Any) -> Tensor:
        seen.attention.append(AttentionCall(*call))
        return torch.zeros_like(seen.attention[-1].q).transpose(1, 2)

    ids = torch.tensor([tokens], device=model.device)
    given = None if positions is None else torch.tensor([positions], device=model.device)
    with _instrumented(model, seen), _WatchLinears(seen):
        body = model.base_model(ids, position_ids=given, use_cache=False, attend=attend)
    seen.hidden = body[0][0]
    return seen


@contextlib.contextmanager
def _instrumented(model: Any, seen: Observation) -> Iterator[None]:
    def note_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            seen.inputs[module] = args[0].shape

    def route(
        module: Any, hidden_states: Tensor, top_k_index: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        seen.routing.add((len(module.down_proj), top_k_index.shape[-1]))
        return hidden_states

    with contextlib.ExitStack() as undo:
        config = model.config
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = _PROBING
        for module in model.modules():
            undo.enter_context(module.register_forward_pre_hook(note_input))
            if is_experts(module):
                module.forward = functools.partial(route, module)
                undo.callback(delattr, module, "forward")
        yield
