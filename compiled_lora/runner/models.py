"""Loads the models that one rank runs: the target and, for some kinds of speculation, a draft."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from ..api.config import EngineConfig
from ..compiler.ingredients import Ingredients
from ..model.decoder import Decoder
from ..model.device import choose_dtype
from ..model.hf.config import PreTrainedConfig
from ..model.loader import WHOLE_MODEL, LoadedModel, Sharding, load_model
from ..model.spec import ModelSpec
from . import cache_key

logger = logging.getLogger(__name__)


class ServedModel(NamedTuple):
    """A loaded model, and how the engine is to run it."""

    config: EngineConfig
    """The engine's settings as they apply to this model."""
    loaded: LoadedModel
    aux_layers: Sequence[int] = ()
    decoder_class: type[Decoder] = Decoder
    is_draft: bool = False

    def cache_ingredients(self, device: torch.device) -> Ingredients:
        return cache_key.ingredients(
            self.config,
            self.loaded.model,
            device,
            self.aux_layers,
            is_draft=self.is_draft,
            tower=self.loaded.tower,
        )

    def create_decoder(self, spec: ModelSpec) -> Decoder:
        return self.decoder_class(
            self.loaded.model,
            spec,
            enable_lora=self.config.enable_lora,
            aux_layers=self.aux_layers,
            is_batch_invariant=self.config.batch_invariant,
            frees_windows=not self.is_draft,
            kv_scales=None if self.config.kv_cache_dtype == "auto" else self.loaded.kv_scales,
            tower=self.loaded.tower,
        )


class DraftModel(Protocol):
    """A second model that drafts for the target, checked but not yet loaded."""

    @property
    def aux_layers(self) -> Sequence[int]:
        """The target's layers whose inputs it reads."""

    def load(self, target: LoadedModel, dtype: torch.dtype) -> ServedModel:
        """Load it onto the target's device."""


def load_models(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    device: torch.device,
    draft: DraftModel | None = None,
    sharding: Sharding = WHOLE_MODEL,
    *,
    without_weights: bool = False,
) -> list[ServedModel]:
    """The target, and then the draft. That is small, so rank 0 alone has it, whole."""
    dtype = choose_dtype(config.dtype, hf_config.dtype, device)
    if device.type == "cuda" and config.dtype == "auto" and dtype == torch.float32:
        logger.warning(
            "%s is not saved in 16 bits, so it runs in float32, which is several times slower and "
            "takes twice the memory: for 16 bits, pass dtype='bfloat16' (--dtype bfloat16)",
            config.model,
        )
    loaded = load_model(
        config, hf_config, torch.device("meta") if without_weights else device, dtype, sharding
    )
    target = ServedModel(config, loaded, draft.aux_layers if draft else ())
    if draft is None or sharding.rank:
        return [target]
    return [target, draft.load(loaded, dtype)._replace(is_draft=True)]
