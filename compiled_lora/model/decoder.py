"""A causal language model as two functions of tensors: the body and the head."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Final

import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from ..kv_cache.layout import lay_out
from ..kv_cache.spec import KVScales, LayerSpec
from ..kv_cache.storage import FP8_STORAGE, LayerCache
from ..ops.gemm import Linear, isolated_linear
from ..ops.layout import RunTables
from ..ops.lora import kernel_linear
from .apply_lora import ApplyLoRA, SwapHead
from .binding import Binding, bind_kv_cache, bind_weights
from .hf.attention import PagedAttention
from .hf.causal_lm import CausalLM, PreTrainedModel
from .hf.image_rows import ImageRows, position_ids
from .hf.mixers import StepStates
from .hf.rope import long_ropes
from .hf.tower import Tower
from .inputs import HeadInputs, StepInputs, resolve_placeholders
from .spec import ModelSpec, Site

_POOL: Final = "lora_pool"


class Decoder:
    """Runs a step's rows through a model as one sequence: only boundary ops tell requests apart."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: ModelSpec,
        *,
        enable_lora: bool,
        aux_layers: Sequence[int] = (),
        is_batch_invariant: bool = False,
        frees_windows: bool = True,
        kv_scales: Mapping[str, KVScales] | None = None,
        tower: Tower | None = None,
    ) -> None:
        """`aux_layers` numbers the layers, in order, whose inputs `body` gives too.

        With `kv_scales`, even none, the KV cache is FP8. They are by attention module.
        A spec that takes images needs the `tower`.
        """
        if strays := sorted((kv_scales or {}).keys() - spec.kv_cache.keys()):
            raise UnsupportedModelError(f"it has KV scales for {strays[0]}, which does not attend")
        self.model = model
        self.spec = spec
        self.aux_layers = aux_layers
        self.is_batch_invariant = is_batch_invariant
        """If so, run it inside `ops.invariance.batch_invariant`."""
        self.linear: Linear = kernel_linear if is_batch_invariant else isolated_linear
        """What computes a dense linear, unless a pass takes it."""
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.kv_scales = kv_scales
        self.page_dtype = self.dtype if kv_scales is None else FP8_STORAGE
        self.lora_sites: Sequence[Site] = spec.sites if enable_lora else ()
        self.embedding_weight = model.get_parameter(spec.embedding.name)
        self.page_layout = lay_out(self.kv_cache_specs(), frees_windows=frees_windows)
        self.has_state = any(layer.request_states() for layer in spec.kv_cache.values())
        self.kv_cache: Mapping[str, LayerCache] = {}
        self.bindings: Mapping[str, Binding] = {}
        self._causal_lm = CausalLM(model, aux_layers)
        self.layers = self._causal_lm.layers
        self.tower = tower
        self._has_three_axes = bool(spec.images and spec.images.has_three_axes)
        self._image_rows = None
        if spec.images:
            deep_layers = self.layers[: spec.images.num_deep_layers]
            self._image_rows = ImageRows(model.get_input_embeddings(), deep_layers)
        self._pool = torch.empty(0)
        self._long_ropes = list(long_ropes(model))
        self.max_short_length = next((rope.max_short_length for rope in self._long_ropes), None)

    def bind(self, kv_cache: Mapping[str, LayerCache], pool: Tensor, tile_table: Tensor) -> None:
        """Run on this KV cache and this adapter pool from now on."""
        self.kv_cache = kv_cache
        self._pool = pool
        self.bindings = bind_weights(self.model, self.spec, tile_table if self.lora_sites else None)
        bind_kv_cache(self.model, self.spec, kv_cache)

    def body(self, inputs: StepInputs) -> Tensor:
        """Each row's final hidden state, then those of the `aux_layers`. Writes to the KV cache."""
        # A tensor for each group, made here, so that no group's number is in the layers' pieces.
        others = (column.clone() for column in inputs.other_slot_mappings.unbind(1))
        slot_mappings = (inputs.slot_mapping, *others)
        attention = PagedAttention(
            slot_mappings, inputs.pages, inputs.decodes, inputs.prefills, inputs.two_way, self.dtype
        )
        runs = RunTables(inputs.state_saves, inputs.decode_runs, inputs.prefill_runs, inputs.blocks)
        states = StepStates(runs) if self.has_state else contextlib.nullcontext()
        offsets = inputs.position_offsets if self._has_three_axes else None
        self._hold(inputs)
        try:
            with ApplyLoRA(self._pool, inputs, self.linear), states:
                return self._causal_lm.hidden_states(
                    resolve_placeholders(inputs.token_ids, inputs.previous_token_ids),
                    position_ids(inputs.positions, offsets),
                    attention,
                    **self.layer_arguments(inputs),
                )
        finally:
            self._hold(None)

    def head(self, inputs: HeadInputs) -> Tensor:
        """Each row's logits."""
        with ApplyLoRA(self._pool, inputs, self.linear):
            return self._causal_lm.logits(inputs.hidden_states)

    def head_with(self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The logits that these rows of a head would give."""
        with SwapHead(self.model.get_parameter(self.spec.head.name), weight, bias, self.linear):
            return self._causal_lm.logits(hidden_states)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that `body` and `head` read besides their inputs, by a stable name."""
        state: dict[str, Tensor] = dict(self.model.named_parameters())
        state.update(self.model.named_buffers())
        for prefix, module in self.model.named_modules():
            state |= {f"{prefix}.{k}": v for k, v in vars(module).items() if isinstance(v, Tensor)}
        for prefix, binding in self.bindings.items():
            state |= {f"{prefix}.{name}": tensor for name, tensor in binding.tensors().items()}
        for prefix, cache in self.kv_cache.items():
            if cache.kv_scales is not None:
                state[f"{prefix}.kv_cache.kv_scales"] = cache.kv_scales
        return state | self._paged_tensors() | self._slot_tensors() | {_POOL: self._pool}

    def resizable_state(self) -> dict[str, str]:
        """The tensors of `state` whose length follows the free memory, with a name for it."""
        paged = dict.fromkeys(self._paged_tensors(), "slots")
        return paged | dict.fromkeys(self._slot_tensors(), "state_slots") | {_POOL: _POOL}

    def kv_cache_specs(self) -> Mapping[str, LayerSpec]:
        """What each layer keeps for a request. A subclass may add to the model's own."""
        return self.spec.kv_cache

    def layer_arguments(self, inputs: StepInputs) -> dict[str, Tensor]:
        """What the model is to hand down to its layers, besides attention."""
        return {}

    def _hold(self, inputs: StepInputs | None) -> None:
        """Give a step's inputs, or None after it, to the modules that no keyword reaches."""
        for rope in self._long_ropes:
            rope.is_long = None if inputs is None else inputs.uses_long_rope
        if self._image_rows is not None:
            self._image_rows.is_image = None if inputs is None else inputs.is_image
            self._image_rows.features = None if inputs is None else inputs.image_features

    def _paged_tensors(self) -> dict[str, Tensor]:
        return {
            f"{layer}.kv_cache.{name}": tensor
            for layer, cache in self.kv_cache.items()
            for name, tensor in cache.tensors.items()
        }

    def _slot_tensors(self) -> dict[str, Tensor]:
        return {
            f"{layer}.kv_cache.state{index}": tensor
            for layer, cache in self.kv_cache.items()
            for index, tensor in enumerate(cache.states)
        }
