"""Finds the model that `speculative_config` names, and checks it before any weights are read."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from ..api.config import LORA_SIZES, EngineConfig
from ..errors import ConfigError
from ..model.hf.config import PreTrainedConfig, load_hf_config
from ..model.hf.tokenizer import TokenizerLoader
from ..model.loader import LoadedModel, load_model
from ..runner.models import DraftModel, ServedModel


def find_draft_model(config: EngineConfig, hf_config: PreTrainedConfig) -> DraftModel | None:
    """The model that will draft for this target, if the method of speculation has one."""
    speculative = config.speculative_config
    if speculative is None or speculative.model is None:
        return None
    dump_dir = config.debug_dump_dir and str(Path(config.debug_dump_dir, "draft"))
    unset: dict[str, Any] = dict.fromkeys(
        (*LORA_SIZES, "tokenizer", "hf_overrides", "quantization", "speculative_config")
    )
    own = dataclasses.replace(
        config,
        model=speculative.model,
        revision=speculative.revision,
        tokenizer_revision=None,
        debug_dump_dir=dump_dir,
        enable_lora=False,
        batch_invariant=False,  # a draft changes no answer
        tensor_parallel_size=1,
        language_model_only=True,  # it takes an image's tokens for text
        **unset,
    )
    if speculative.method == "eagle3":
        from .eagle3.checkpoint import Eagle3Head

        return Eagle3Head(own, hf_config.get_text_config())
    return SmallerModel(own, config, hf_config)


class SmallerModel:
    """A language model of its own, with the target's vocabulary."""

    aux_layers = ()

    def __init__(
        self, config: EngineConfig, target: EngineConfig, target_hf_config: PreTrainedConfig
    ) -> None:
        self._config = config
        self._hf_config = load_hf_config(config)
        if reason := self._vocabulary_mismatch(target, target_hf_config):
            message = f"the draft {config.model!r} does not fit the target: {reason}"
            raise ConfigError(message, "speculative_config")

    def load(self, target: LoadedModel, dtype: torch.dtype) -> ServedModel:
        loaded = load_model(self._config, self._hf_config, target.model.device, dtype)
        return ServedModel(self._config, loaded)

    def _vocabulary_mismatch(
        self, target: EngineConfig, target_hf_config: PreTrainedConfig
    ) -> str | None:
        """Compare tokenizers if both have one: models pad a vocabulary to different sizes."""
        both = [(self._config, self._hf_config), (target, target_hf_config)]
        try:
            vocabularies = [TokenizerLoader(*configs).base.get_vocab() for configs in both]
        except ConfigError:
            own, wanted = (hf_config.get_text_config().vocab_size for _, hf_config in both)
            return None if own == wanted else f"it has {own} tokens, and not {wanted}"
        fewer, more = sorted(vocabularies, key=len)
        if different := [token for token, index in fewer.items() if more.get(token) != index]:
            return f"their tokenizers differ in {len(different)} tokens, such as {min(different)!r}"
        return None
