"""Reads an EAGLE-3 head in any of its published forms, and checks it against its target."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import LlamaConfig, PreTrainedConfig

from ...api.config import EngineConfig
from ...errors import ConfigError
from ...model.formats import DenseWeight
from ...model.hf import internals
from ...model.hf.attention import IMPLEMENTATION
from ...model.hf.checkpoint import Checkpoint, open_checkpoint
from ...model.hf.config import loading
from ...model.hf.support import unsupported_features
from ...model.hf.weights import reads_checkpoint
from ...model.loader import LoadedModel
from ...model.weight_loader import WeightLoader
from ...runner.models import ServedModel
from .model import Eagle3ForCausalLM
from .proposer import Eagle3Decoder

_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
_UNSUPPORTED_VARIANTS = ("norm_output", "fc_norm", "norm_before_fc", "parallel_drafting")
_QUANTIZATION = "quantization_config"
_KEY_MAPPING = {
    r"^(midlayer|layers\.0)\.": "model.layers.0.",
    r"^embed_tokens\.": "model.embed_tokens.",
    r"^norm\.": "lm_head.norm.",
}
_EMBEDDING = "model.embed_tokens.weight"


class Eagle3Head:
    """A head that fits its target, and has not been loaded yet: a `runner.models.DraftModel`."""

    def __init__(self, config: EngineConfig, target: PreTrainedConfig) -> None:
        self._config = config
        self._what = f"the EAGLE-3 head {config.model!r}"
        with loading(self._what):
            saved, _ = LlamaConfig.get_config_dict(
                config.model, revision=config.revision, cache_dir=config.download_dir
            )
            self._hf_config = _as_llama_config(saved, target.num_hidden_layers)
        self.aux_layers: list[int] = self._hf_config.aux_layers
        if reasons := _misfits(saved, self._hf_config, target):
            message = f"{self._what} does not fit: {'; '.join(reasons)}"
            raise ConfigError(message, "speculative_config")

    def load(self, target: LoadedModel, dtype: torch.dtype) -> ServedModel:
        with torch.device("meta"):
            options = {"dtype": dtype, "attn_implementation": IMPLEMENTATION}
            model = internals.from_config(Eagle3ForCausalLM, self._hf_config, **options)
        device = target.model.device
        loader = WeightLoader(model, device)
        # What a head leaves out: the target's embedding, and the map of a vocabulary that is whole.
        implied = {}
        embedding = target.model.get_input_embeddings().get_parameter("weight")
        if embedding.shape == model.get_parameter(_EMBEDDING).shape:
            implied[_EMBEDDING] = DenseWeight(embedding.data)
        if self._hf_config.draft_vocab_size == self._hf_config.vocab_size:
            implied["d2t"] = DenseWeight(torch.zeros(self._hf_config.vocab_size, dtype=torch.int64))
        checkpoint = Checkpoint({**implied}, unused=set())
        if reads_checkpoint(self._config, device):
            with loading(self._what):
                saved = open_checkpoint(self._config, model, _KEY_MAPPING)
                checkpoint = Checkpoint({**implied, **saved.weights}, saved.unused)
                self._check_tensors(checkpoint, loader)
        loader.fill(checkpoint.weights, self._config.seed)
        return ServedModel(self._config, LoadedModel(model), decoder_class=Eagle3Decoder)

    def _check_tensors(self, checkpoint: Checkpoint, loader: WeightLoader) -> None:
        faults = {
            "lacks": loader.missing(checkpoint.weights),
            "has unknown tensors": checkpoint.unused,
            "has another shape than its config says for": loader.misshapen(checkpoint.weights),
        }
        if found := [
            f"it {what} {', '.join(sorted(keys))}" for what, keys in faults.items() if keys
        ]:
            raise ConfigError("; ".join(found))
        offsets = checkpoint.weights["d2t"].dequantize()
        token_ids = offsets + torch.arange(len(offsets))
        if token_ids.min() < 0 or token_ids.max() >= self._hf_config.vocab_size:
            raise ConfigError("its d2t maps to tokens outside the target's vocabulary")


def _as_llama_config(saved: Mapping[str, Any], num_target_layers: int) -> LlamaConfig:
    """Whatever its model_type, a head is a Llama layer."""
    # The `speculators` library nests the layer's config, and has another default.
    nested = saved.get("transformer_layer_config")
    layer = {name: value for name, value in (nested or saved).items() if name != "model_type"}
    if "hidden_size" not in layer:
        raise ConfigError("it has no config.json that gives a hidden_size")
    own = {
        "draft_vocab_size": saved.get("draft_vocab_size") or layer.get("vocab_size"),
        "target_hidden_size": saved.get("target_hidden_size") or layer.get("hidden_size"),
        "norm_before_residual": bool(saved.get("norm_before_residual", nested)),
        "aux_layers": _aux_layers(saved, num_target_layers),
    }
    # Heads keep these from their target's config, where they mean something else.
    fixed = {"num_hidden_layers": 1, "tie_word_embeddings": False, "layer_types": None}
    return LlamaConfig.from_dict(layer | own | fixed)


def _aux_layers(saved: Mapping[str, Any], num_layers: int) -> list[int]:
    """The target's layers whose inputs the head reads. SpecForge names the layers before those."""
    if outputs := (saved.get("eagle_config") or {}).get(_AUX_LAYERS):
        return sorted(index + 1 for index in outputs)
    return sorted(saved.get(_AUX_LAYERS) or (2, num_layers // 2, num_layers - 3))


def _misfits(saved: Mapping[str, Any], head: LlamaConfig, target: PreTrainedConfig) -> list[str]:
    options = {**saved, **(saved.get("eagle_config") or {})}
    features = [name for name in (*_UNSUPPORTED_VARIANTS, _QUANTIZATION) if options.get(name)]
    features += unsupported_features(head)
    reasons = [f"it uses {feature}, which is not supported" for feature in features]
    for name, size in (("hidden_size", head.target_hidden_size), ("vocab_size", head.vocab_size)):
        if size != getattr(target, name):
            reasons.append(
                f"it is for a {name} of {size}, and the target's is {getattr(target, name)}"
            )
    if not all(index in range(target.num_hidden_layers) for index in head.aux_layers):
        reasons.append(
            f"it reads the inputs of layers {head.aux_layers}, "
            f"and the target has {target.num_hidden_layers} layers"
        )
    return reasons
