"""A causal language model as two functions of tensors: the body and the head."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ..ops.layout import PAGE_SIZE
from .attention import PagedAttention, find_attention_layers
from .lora import ApplyLoRA

_CACHES = ("paged_keys", "paged_values")


class _FinishedBody(nn.Module):
    """Stands in for the body, so that the model's own code computes and transforms the logits."""

    def forward(self, *_: object, inputs_embeds: Any, **__: object) -> object:
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=inputs_embeds)


class Decoder:
    """Rows of many requests run as one sequence, and only attention tells them apart."""

    def __init__(self, model: Any, *, lora: bool) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocab_size: int = model.config.vocab_size
        try:
            self._attention = find_attention_layers(model)
        except ValueError as error:
            raise ValueError(f"{type(model).__name__} cannot be served: {error}") from error
        modules = dict(model.named_modules())
        self.layers = [m for m in modules.values() if isinstance(m, GradientCheckpointingLayer)]
        self.linears: dict[str, Tensor] = {
            name: m.weight for name, m in modules.items() if lora and isinstance(m, nn.Linear)
        }
        """The weights that adapters may change, in the order of the tile table's columns."""
        self._pool = torch.empty(0)
        self._headless = copy.copy(model)
        self._headless._modules = {**model._modules, model.base_model_prefix: _FinishedBody()}

    @property
    def page_bytes(self) -> int:
        width = sum(layer.kv_heads * layer.head_dim for layer in self._attention)
        return 2 * PAGE_SIZE * width * self.dtype.itemsize

    def allocate_cache(self, pages: int) -> None:
        for module, kv_heads, head_dim in self._attention:
            for name in _CACHES:
                shape = (pages * PAGE_SIZE, kv_heads, head_dim)
                cache = torch.empty(shape, dtype=self.dtype, device=self.device)
                module.register_buffer(name, cache, persistent=False)

    def attach_pool(self, pool: Tensor, table: Tensor) -> None:
        self._pool = pool
        for weight, tiles in zip(self.linears.values(), table.unbind(1), strict=True):
            weight.lora_tiles = tiles  # type: ignore[attr-defined]

    def state(self) -> dict[str, Tensor]:
        """Every tensor that `body` and `head` read besides their arguments, by a stable name."""
        state = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        for prefix, module in self.model.named_modules():
            state |= {f"{prefix}.{k}": v for k, v in vars(module).items() if isinstance(v, Tensor)}
        for name, weight in self.linears.items():
            state[f"{name}.lora_tiles"] = weight.lora_tiles  # type: ignore[attr-defined]
        return {**state, "lora_pool": self._pool}

    @staticmethod
    def is_resizable(name: str) -> bool:
        """Whether this tensor of `state` has a length that depends on the free memory."""
        return name.endswith((*_CACHES, "lora_pool"))

    def body(
        self,
        token_ids: Tensor,
        sampled: Tensor,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
        decodes: Tensor,
        prefills: Tensor,
        spans: Tensor,
        scales: Tensor,
    ) -> Tensor:
        """Each row's final hidden state. Writes each row's key and value to the cache."""
        with ApplyLoRA(self._pool, spans, scales):
            hidden: Tensor = self.model.base_model(
                input_ids=resolve_tokens(token_ids, sampled)[None],
                position_ids=positions.long()[None],
                use_cache=False,
                attend=PagedAttention(slots, pages, decodes, prefills),
            )[0]
        return hidden[0]

    def head(self, hidden: Tensor, spans: Tensor, scales: Tensor) -> Tensor:
        """Logits. `spans` is for these rows, which need not be all of the step's."""
        with ApplyLoRA(self._pool, spans, scales):
            logits: Tensor = self._headless.forward(inputs_embeds=hidden[None]).logits
        return logits[0]


def resolve_tokens(token_ids: Tensor, sampled: Tensor) -> Tensor:
    """Replace each placeholder -1 - i with the previous step's sample i."""
    token_ids = token_ids.long()
    return torch.where(token_ids < 0, sampled[(-1 - token_ids).clamp(min=0)], token_ids)
