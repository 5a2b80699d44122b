"""Makes transformers' own model round what the engine rounds, to bound the engine's error.

It is plain PyTorch, and shares no code with the ops, whose faults it would otherwise excuse.
"""

import sys
from collections.abc import Mapping
from typing import Final

import torch
from torch import Tensor, nn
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


def _rounded(x: Tensor, scale: Tensor | float) -> Tensor:
    """x after a trip through e4m3, which saturates."""
    codes = (x.float() / scale).clamp(-_LARGEST, _LARGEST).to(_E4M3)
    return (codes.float() * scale).to(x.dtype)
