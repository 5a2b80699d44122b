"""Runs an EAGLE-3 head on the target's hidden states."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...kv_cache.spec import HiddenStateSpec, LayerSpec
from ...model.decoder import Decoder
from ...model.inputs import StepInputs, sample_indices
from ...ops.gemm import isolated_linear
from ...runner.model_runner import ModelRunner
from ..model_proposer import ModelProposer
from ..proposer import DraftRequest

_FEATURES = "fc"
"""The head's linear that turns the target's hidden states into features, which are cached."""


class Eagle3Decoder(Decoder):
    """A head's decoder. It caches features too, so that it need not run until drafts are wanted."""

    def kv_cache_specs(self) -> Mapping[str, LayerSpec]:
        width = self.spec.hidden_size * self.dtype.itemsize // self.page_dtype.itemsize
        return {**self.spec.kv_cache, _FEATURES: HiddenStateSpec(width)}

    def layer_arguments(self, inputs: StepInputs) -> dict[str, Tensor]:
        return {"features": inputs.inputs_embeds[None]}


class Eagle3Proposer(ModelProposer):
    """Proposes a head's tokens. Position p's row has the target's features at p, and token p + 1.

    Where requests share a prefix, its last row has the next token of the first of them to draft.
    That can cost another a draft, but never changes its answer.
    """

    token_shift = 1

    def __init__(self, runner: ModelRunner, target: ModelRunner) -> None:
        super().__init__(runner, target.decoder.spec.vocab_size)
        head = runner.decoder.model
        stored = runner.decoder.kv_cache[_FEATURES].tensors["hidden_states"]
        self._features = stored.view(runner.decoder.dtype)
        self._feature_weight = head.get_parameter(f"{_FEATURES}.weight")
        self._draft_to_target = head.get_buffer("d2t")
        target.on_aux_hidden_states = self._store_features

    def _store_features(self, slot_mapping: Tensor, aux_hidden_states: Tensor) -> None:
        self._features.index_put_(
            (slot_mapping,), isolated_linear(aux_hidden_states, self._feature_weight)
        )

    def complete_inputs(self, previous: Tensor | None, inputs: StepInputs) -> None:
        if previous is None:
            torch.index_select(self._features, 0, inputs.slot_mapping, out=inputs.inputs_embeds)
        else:
            # Past the target's features, the head's own hidden states stand in for them.
            samples = sample_indices(inputs.token_ids)
            torch.index_select(previous, 0, samples, out=inputs.inputs_embeds)

    def choose(self, logits: Tensor) -> Tensor:
        token_ids = logits.argmax(dim=-1)
        return token_ids + self._draft_to_target[token_ids]

    def num_reusable_tokens(self, request: DraftRequest) -> int:
        # Rows that had a stand-in are run again, even if their drafts were right.
        return len(request.token_ids) - 1
