"""The one loader: build a model without values, shard it, and fill in this rank's weights.

A single device is the case in which nothing is sharded.
"""

import logging
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..api.config import EngineConfig
from ..errors import UnsupportedModelError
from ..kv_cache.spec import KVScales
from ..utils.host_memory import gib
from .binding import quantized_weight_of
from .formats import WeightFormat
from .hf.build import build_skeleton
from .hf.causal_lm import PreTrainedModel
from .hf.config import PreTrainedConfig, load_eos_token_ids
from .hf.mixers import route_mixers
from .hf.rope import separate_rows
from .hf.tower import Tower
from .hf.weights import find_weights, is_quantized, reads_checkpoint
from .shard import ShardRule
from .tower_loader import load_tower
from .weight_loader import WeightLoader

logger = logging.getLogger(__name__)


class Sharding(NamedTuple):
    """Which part of a model to load. The default is all of it."""

    rank: int = 0
    num_ranks: int = 1
    divide: Callable[[PreTrainedModel], Mapping[str, ShardRule]] = lambda _: {}
    """Makes a model's modules work on shards, and returns each divided parameter's rule."""


WHOLE_MODEL = Sharding()


class LoadedModel(NamedTuple):
    """A model with its weights, or with one rank's shards of them."""

    model: PreTrainedModel
    eos_token_ids: frozenset[int] = frozenset()
    num_ranks: int = 1
    shard_rules: Mapping[str, ShardRule] = {}
    unsharded: Mapping[str, WeightFormat] = {}
    """The divided parameters, whole. Their values stay in the checkpoint's files."""
    kv_scales: Mapping[str, KVScales] = {}
    """For an FP8 KV cache: those that the checkpoint has, by the attention module's name."""
    tower: Tower | None = None
    """Every rank has all of it."""
    image_refusal: str | None = None
    """Why there is none."""

    def without_tower(self, reason: str) -> "LoadedModel":
        return self._replace(tower=None, image_refusal=reason)


def load_model(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    sharding: Sharding = WHOLE_MODEL,
) -> LoadedModel:
    """Load a checkpoint's text model and its tower. On the meta device, they have no values."""
    model = build_skeleton(config, hf_config, dtype)
    rules = sharding.divide(model)
    loader = WeightLoader(model, device, rules, sharding.rank)
    if not is_quantized(config, hf_config):
        loader.check_room({})  # the size is known already, so nothing need be downloaded
    found = find_weights(config, hf_config, model, device, loader.check_fit)
    unsharded = loader.fill(found.weights, config.seed)
    if rules and sharding.rank == 0:
        _log_replicated(model, rules)
    # Only now, since the model's own initialisation goes by its modules' classes.
    route_mixers(model)
    separate_rows(model)
    eos_token_ids = load_eos_token_ids(config, model, from_files=reads_checkpoint(config, device))
    loaded = LoadedModel(
        model, eos_token_ids, sharding.num_ranks, rules, unsharded, found.kv_scales
    )
    try:
        return loaded._replace(tower=load_tower(config, hf_config, model, found.saved))
    except UnsupportedModelError as error:  # text needs no tower
        return loaded.without_tower(str(error))


def _log_replicated(model: nn.Module, rules: Mapping[str, ShardRule]) -> None:
    whole = {name: p for name, p in model.named_parameters() if name not in rules}
    kinds = {re.sub(r"\.\d+\.", ".*.", name): None for name, p in whole.items() if p.dim() > 1}
    size = gib(sum((quantized_weight_of(p) or p).nbytes for p in whole.values()))
    logger.info("every rank holds all of the norms and of %s: %s", ", ".join(kinds), size)
