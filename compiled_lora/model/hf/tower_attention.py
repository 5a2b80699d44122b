"""Gives a tower that packs its windows end to end one attention kernel for all of them.

Without FlashAttention's own package, transformers launches a kernel for each window, and cuDNN
plans anew for each size of image. torch has FlashAttention's kernel too.
"""

import inspect
from typing import Final

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from . import internals

_PACKED: Final = "compiled_lora_flash"
"""Towers hand their windows' bounds only to an implementation with `flash` in its name."""


def use_packed_attention(tower: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Switch each attention module that can take the kernel, if the device has it."""
    if device.type != "cuda" or dtype.itemsize != 2 or torch.version.hip:
        return
    for module in tower.modules():
        is_packed = "cu_seqlens" in inspect.signature(module.forward).parameters
        fits = getattr(module, "head_dim", 1) % 8 == 0
        if is_packed and fits and getattr(module, "num_key_value_groups", None) == 1:
            internals.set_attention_implementation(module.config, _PACKED)  # type: ignore[arg-type]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | Tensor = 0,
    **_: object,
) -> tuple[Tensor, None]:
    if cu_seq_lens_q is None:  # another module of the same config
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, scaling=scaling, is_causal=is_causal
        )
    q, k, v = (heads[0].transpose(0, 1) for heads in (query, key, value))
    bounds, longest = cu_seq_lens_q.int(), int(max_length_q)
    out = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scaling)
    assert isinstance(out, Tensor)
    return out[None], None


AttentionInterface.register(_PACKED, _attend)
AttentionMaskInterface.register(_PACKED, sdpa_mask)
