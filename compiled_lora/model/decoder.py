"""A causal language model as two functions of tensors: the body and the head."""

from collections.abc import Mapping, Sequence
from typing import Final

import torch
from torch import Tensor

from ..kv_cache.spec import LayerSpec, group_layers
from ..kv_cache.storage import LayerCache
from .apply_lora import ApplyLoRA, SwapHead
from .binding import Binding, bind_kv_cache, bind_weights
from .hf.attention import PagedAttention
from .hf.causal_lm import CausalLM, PreTrainedModel
from .inputs import HeadInputs, StepInputs, resolve_placeholders
from .spec import ModelSpec, Site

_POOL: Final = "lora_pool"


class Decoder:
    """Runs a step's rows through a model as one sequence: only attention tells requests apart."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: ModelSpec,
        *,
        enable_lora: bool,
        aux_layers: Sequence[int] = (),
    ) -> None:
        """`aux_layers` numbers the layers, in order, whose inputs `body` gives too."""
        self.model = model
        self.spec = spec
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.lora_sites: Sequence[Site] = spec.sites if enable_lora else ()
        self.embedding_weight = model.get_parameter(spec.embedding.name)
        self.kv_cache_groups = group_layers(self.kv_cache_specs())
        self.kv_cache: Mapping[str, LayerCache[LayerSpec]] = {}
        self.bindings: Mapping[str, Binding] = {}
        self._causal_lm = CausalLM(model, aux_layers)
        self.layers = self._causal_lm.layers
        self._pool = torch.empty(0)

    def bind(
        self, kv_cache: Mapping[str, LayerCache[LayerSpec]], pool: Tensor, tile_table: Tensor
    ) -> None:
        """Run on this KV cache and this adapter pool from now on."""
        self.kv_cache = kv_cache
        self._pool = pool
        self.bindings = bind_weights(self.model, self.spec, tile_table if self.lora_sites else None)
        bind_kv_cache(self.model, self.spec, kv_cache)

    def body(self, inputs: StepInputs) -> Tensor:
        """Each row's final hidden state, then those of the `aux_layers`. Writes to the KV cache."""
        with ApplyLoRA(self._pool, inputs):
            return self._causal_lm.hidden_states(
                resolve_placeholders(inputs.token_ids, inputs.previous_token_ids),
                inputs.positions,
                PagedAttention(inputs.slot_mapping, inputs.pages, inputs.decodes, inputs.prefills),
                **self.layer_arguments(inputs),
            )

    def head(self, inputs: HeadInputs) -> Tensor:
        """Each row's logits."""
        with ApplyLoRA(self._pool, inputs):
            return self._causal_lm.logits(inputs.hidden_states)

    def head_with(self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The logits that these rows of a head would give."""
        with SwapHead(self.model.get_parameter(self.spec.head.name), weight, bias):
            return self._causal_lm.logits(hidden_states)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that `body` and `head` read besides their inputs, by a stable name."""
        state: dict[str, Tensor] = dict(self.model.named_parameters())
        state.update(self.model.named_buffers())
        for prefix, module in self.model.named_modules():
            state |= {f"{prefix}.{k}": v for k, v in vars(module).items() if isinstance(v, Tensor)}
        for prefix, binding in self.bindings.items():
            state |= {f"{prefix}.{name}": tensor for name, tensor in binding.tensors().items()}
        return state | self._kv_cache_tensors() | {_POOL: self._pool}

    def resizable_state(self) -> dict[str, str]:
        """The tensors of `state` whose length follows the free memory, with a name for it."""
        return dict.fromkeys(self._kv_cache_tensors(), "slots") | {_POOL: _POOL}

    def kv_cache_specs(self) -> Mapping[str, LayerSpec]:
        """What each layer keeps for a token. A subclass may add to the model's own."""
        return self.spec.kv_cache

    def layer_arguments(self, inputs: StepInputs) -> dict[str, Tensor]:
        """What the model is to hand down to its layers, besides attention."""
        return {}

    def _kv_cache_tensors(self) -> dict[str, Tensor]:
        return {
            f"{layer}.kv_cache.{name}": tensor
            for layer, cache in self.kv_cache.items()
            for name, tensor in cache.tensors.items()
        }
