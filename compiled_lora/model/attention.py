"""Routes the model's attention to `paged_attention`, through transformers' own interface."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..ops.attention import paged_attention

IMPLEMENTATION: Final = "compiled_lora"

# Arguments that models pass to attention and that do not change its result.
_HARMLESS = {"scaling", "sliding_window", "position_ids", "use_cache", "cache_position"}


def _dispatch(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    """The model hands its keyword arguments down to here, and `attend` is among them."""
    if "attend" not in options:
        raise ValueError("it does not pass keyword arguments down to its attention")
    return options.pop("attend")(module, q, k, v, mask, options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


class PagedAttention(NamedTuple):
    """One step's attention. `slots` says where each row's key and value go."""

    slots: Tensor
    pages: Tensor
    decodes: Tensor
    prefills: Tensor

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, options: dict[str, Any]
    ) -> Tensor:
        q, k, v = (heads[0].transpose(0, 1) for heads in (q, k, v))
        keys, values = module.paged_keys, module.paged_values
        # Plain indexing, so that Inductor fuses the write with the rotation before it.
        keys.index_put_((self.slots,), k)
        values.index_put_((self.slots,), v)
        out = q.new_empty(q.shape)
        scale = options.get("scaling") or q.shape[-1] ** -0.5
        window = options.get("sliding_window") or 0
        spans = (self.pages, self.decodes, self.prefills)
        paged_attention(out, q.contiguous(), keys, values, *spans, scale, window)
        return out[None]


class AttentionLayer(NamedTuple):
    module: nn.Module
    kv_heads: int
    head_dim: int


def find_attention_layers(model: Any) -> list[AttentionLayer]:
    """Run two tokens to see what each layer asks of attention, and refuse what our op lacks."""
    layers: list[AttentionLayer] = []
    windows: list[int] = []

    def probe(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Any) -> Tensor:
        asked = [
            name
            for name, value in options.items()
            if name not in _HARMLESS and (isinstance(value, Tensor) or value)
        ]
        asked += ["a mask of its own"] * (mask is not None)
        asked += ["non-causal attention"] * (not getattr(module, "is_causal", True))
        asked += ["values of another size than keys"] * (k.shape != v.shape)
        if asked:
            raise ValueError(f"its attention needs what is not supported: {', '.join(asked)}")
        layers.append(AttentionLayer(module, k.shape[1], k.shape[3]))
        windows.append(options.get("sliding_window") or 0)
        return torch.zeros_like(q).transpose(1, 2)

    def second_row(first_token: int) -> Tensor:
        layers.clear()
        windows.clear()
        tokens, positions = torch.tensor([[[first_token, 5]], [[0, 1]]], device=model.device)
        body = model.base_model(tokens, position_ids=positions, use_cache=False, attend=probe)
        row: Tensor = body[0][0, 1]
        return row

    # Neighbouring rows belong to different requests, so only attention may look across them.
    if not torch.allclose(second_row(3), second_row(4), rtol=0, atol=0, equal_nan=True):
        raise ValueError("it mixes tokens outside attention, as state-space layers do")
    config = model.config
    if not len({layer.module for layer in layers}) == len(layers) == config.num_hidden_layers:
        raise ValueError("its layers do not each call transformers' attention interface once")
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
    if windows != [window if kind == "sliding_attention" else 0 for kind in kinds]:
        raise ValueError("the sliding window in its config does not reach its attention")
    return layers
