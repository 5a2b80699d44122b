"""Routes the model's attention to `paged_attention`, through transformers' own interface."""

from typing import Any, Final, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ...errors import UnsupportedModelError
from ...ops.attention import paged_attention
from ...ops.quantize_kv import quantize_kv
from ..binding import kv_cache_of

IMPLEMENTATION: Final = "compiled_lora"


class AttentionCall(NamedTuple):
    """What a layer hands to attention. The three tensors are [1, heads, rows, head size]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    options: dict[str, Any]


class Attention(Protocol):
    """Does every layer's attention in one run of a model."""

    def attend(self, call: AttentionCall) -> Tensor:
        """Gives [1, rows, heads, head size]."""


def dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    """Call the `Attention` that the model was given, and has handed down among its keywords."""
    if "engine_attention" not in options:
        raise UnsupportedModelError("it does not pass keyword arguments down to its attention")
    attention: Attention = options.pop("engine_attention")
    return attention.attend(AttentionCall(module, query, key, value, attention_mask, options)), None


AttentionInterface.register(IMPLEMENTATION, dispatch)


class PagedAttention(NamedTuple):
    """One step's attention: it writes each layer's keys and values, and then attends."""

    slot_mappings: tuple[Tensor, ...]
    """One for each layer group."""
    pages: Tensor
    decodes: Tensor
    prefills: Tensor
    two_way: Tensor
    dtype: torch.dtype
    """The model's. Some layers hand over queries or keys in another."""

    def attend(self, call: AttentionCall) -> Tensor:
        cache = kv_cache_of(call.module)
        keys = cache.tensors["keys"]
        values = cache.tensors["values"]
        q = _by_row(call.query, self.dtype)
        if not cache.is_shared:
            k = _by_row(call.key, self.dtype)
            v = _by_row(call.value, self.dtype)
            if cache.kv_scales is not None:
                k, v = quantize_kv(k, v, cache.kv_scales)
            # Plain indexing, so that Inductor fuses the write with the rotation before it.
            keys.index_put_((self.slot_mappings[cache.group],), k)
            values.index_put_((self.slot_mappings[cache.group],), v)
        out = q.new_empty(*q.shape[:-1], values.shape[-1])
        paged_attention(
            out,
            q.contiguous(),
            keys,
            values,
            self.pages,
            self.decodes,
            self.prefills,
            float(call.options.get("scaling") or q.shape[-1] ** -0.5),
            cache.sliding_window,
            float(call.options.get("softcap") or 0),
            call.options.get("s_aux"),
            cache.group,
            cache.kv_scales,
            self.two_way if cache.is_two_way else None,
        )
        return out[None]


def _by_row(heads: Tensor, dtype: torch.dtype) -> Tensor:
    return heads[0].transpose(0, 1).to(dtype)
