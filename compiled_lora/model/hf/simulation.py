"""Makes transformers' own model round what the engine rounds, to bound the engine's error.

It is plain PyTorch, and shares no code with the ops, whose faults it would otherwise excuse.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from ...kv_cache.spec import KVScales
from . import internals

_WITH_FP8_CACHE: Final = "compiled_lora_simulation"
_E4M3: Final = torch.float8_e4m3fn
_LARGEST: Final = torch.finfo(_E4M3).max


def simulate_fp8_kv_cache(model: PreTrainedModel, kv_scales: Mapping[str, KVScales]) -> None:
    """From now on, attend over rounded keys and values. Every attention module needs its scales."""
    for name, scales in kv_scales.items():
        module = model.get_submodule(name)
        module.simulated_kv_scales = scales  # type: ignore[assignment]
        internals.set_attention_implementation(module.config, _WITH_FP8_CACHE)  # type: ignore[arg-type]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: object, **options: object
) -> object:
    scales: KVScales = module.simulated_kv_scales  # type: ignore[assignment]
    eager = sys.modules[type(module).__module__].eager_attention_forward
    key, value = _rounded(key, scales.key), _rounded(value, scales.value)
    return eager(module, query, key, value, *args, **options)


AttentionInterface.register(_WITH_FP8_CACHE, _attend)
AttentionMaskInterface.register(_WITH_FP8_CACHE, eager_mask)


def simulate_fp8_inputs(model: PreTrainedModel, weight_names: Iterable[str]) -> None:
    """From now on, round each token's input to these weights, with a scale of its own.

    Call it before PEFT wraps the modules: LoRA on a linear then reads the input as it was.
    """
    for module in {model.get_submodule(name.rpartition(".")[0]) for name in weight_names}:
        if internals.uses_experts_interface(module):
            internals.set_experts_implementation(model.config.get_text_config(), "eager")
            module.register_forward_pre_hook(_start_rounding)
            module.register_forward_hook(_stop_rounding, always_call=True)
        else:
            module.register_forward_pre_hook(_round_input)


def _round_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return _rounded_by_row(args[0]), *args[1:]


def _start_rounding(*_: object) -> None:
    _ROUND_PRODUCTS.__enter__()  # type: ignore[no-untyped-call]


def _stop_rounding(*_: object) -> None:
    _ROUND_PRODUCTS.__exit__(None, None, None)  # type: ignore[no-untyped-call]


class _RoundProducts(TorchFunctionMode):
    """Rounds the input of each product with one expert's weight, which no module of its own has."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func in (F.linear, Tensor.matmul) and args[1].dim() == 2:
            args = (_rounded_by_row(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


_ROUND_PRODUCTS: Final = _RoundProducts()


def _rounded_by_row(x: Tensor) -> Tensor:
    largest = x.float().abs().amax(-1, keepdim=True)
    return _rounded(x, torch.where(largest == 0, 1, largest / _LARGEST))


def _rounded(x: Tensor, scale: Tensor | float) -> Tensor:
    """x after a trip through e4m3, which saturates."""
    codes = (x.float() / scale).clamp(-_LARGEST, _LARGEST).to(_E4M3)
    return (codes.float() * scale).to(x.dtype)
