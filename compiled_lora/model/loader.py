"""The one loader: build a model without values, shard it, and fill in this rank's weights.

A single device is the case in which nothing is sharded.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..api.config import EngineConfig
from ..errors import ConfigError
from ..utils.host_memory import available_memory, gib
from .device import seeded
from .formats import DenseWeight, WeightFormat
from .hf import internals
from .hf.build import build_skeleton
from .hf.causal_lm import PreTrainedModel
from .hf.checkpoint import Checkpoint, open_checkpoint
from .hf.config import PreTrainedConfig, load_eos_token_ids, loading
from .hf.mixers import route_mixers
from .hf.multimodal import is_multimodal, text_key_mapping
from .hf.rope import separate_rows
from .hf.task import check_task
from .shard import ShardRule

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


def load_model(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    sharding: Sharding = WHOLE_MODEL,
) -> LoadedModel:
    """Load a checkpoint's text model. On the meta device, it has shapes and no values."""
    model = build_skeleton(config, hf_config, dtype)
    rules = sharding.divide(model)
    if rules and sharding.rank == 0:
        _log_replicated(model, rules)
    loader = WeightLoader(model, device, rules, sharding.rank)
    checkpoint = None
    if reads_checkpoint(config, device):
        what = f"the model {config.model!r}"
        with loading(what):
            checkpoint = open_checkpoint(config, model, text_key_mapping(hf_config))
        check_task(config, hf_config, model, checkpoint)
        with loading(what):
            _refuse_misfit(loader.missing(checkpoint), loader.misshapen(checkpoint))
        if checkpoint.unused and not is_multimodal(hf_config):
            unused = checkpoint.unused
            logger.warning(
                "the model does not use %d tensors, such as %s", len(unused), min(unused)
            )
    unsharded = loader.fill(checkpoint, config.seed)
    # Only now, since the model's own initialisation goes by its modules' classes.
    route_mixers(model)
    separate_rows(model)
    eos_token_ids = load_eos_token_ids(config, model, from_files=checkpoint is not None)
    return LoadedModel(model, eos_token_ids, sharding.num_ranks, rules, unsharded)


def reads_checkpoint(config: EngineConfig, device: torch.device) -> bool:
    """Whether a model's weights come from its files. Dummy ones, and shapes alone, need none."""
    return config.load_format != "dummy" and device.type != "meta"


class WeightLoader:
    """Gives a model that was built on the meta device its values."""

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        rules: Mapping[str, ShardRule] | None = None,
        rank: int = 0,
    ) -> None:
        """Refuses a model that would not fit the host, before anything is read."""
        self._model = model
        self._device = device
        self._rules = rules or {}
        self._rank = rank
        self._wanted: dict[str, Tensor] = model.state_dict(keep_vars=True)
        """The whole tensors that a checkpoint should have, without values."""
        self._tied_names: dict[Tensor, list[str]] = {}
        for name, tensor in self._wanted.items():
            self._tied_names.setdefault(tensor, []).append(name)
        if device.type == "cpu":
            self._check_room()

    def missing(self, checkpoint: Checkpoint) -> set[str]:
        """The model's tensors that a checkpoint lacks. Any one of tied tensors serves for all."""
        absent = (n for n in self._tied_names.values() if checkpoint.weights.keys().isdisjoint(n))
        return {names[0] for names in absent if not internals.may_be_missing(self._model, names[0])}

    def misshapen(self, checkpoint: Checkpoint) -> set[str]:
        """A checkpoint's tensors whose shape is not the model's."""
        saved = checkpoint.weights
        return {name for name, weight in saved.items() if weight.shape != self._wanted[name].shape}

    def fill(self, checkpoint: Checkpoint | None, seed: int) -> dict[str, WeightFormat]:
        """Load a checkpoint that fits, or random weights. Returns the divided ones, whole."""
        saved = checkpoint.weights if checkpoint else {}
        self._initialize([n for n in self._tied_names.values() if saved.keys().isdisjoint(n)], seed)
        unsharded: dict[str, WeightFormat] = {}
        for names in self._tied_names.values():
            for tied in _still_tied(names, saved):
                unsharded |= self._fill_tied(tied, _first_saved(tied, saved))
        self._model.eval().requires_grad_(False)
        return unsharded

    def _initialize(self, unsaved: Iterable[list[str]], seed: int) -> None:
        """Let the model make what no checkpoint gives it: RoPE's tables, or every dummy weight."""
        for name, buffer in list(self._model.named_buffers(remove_duplicate=False)):
            _assign(self._model, name, torch.zeros_like(buffer, device=self._device))
        for names in unsaved:
            name = self._whole_first(names)[0]
            if not isinstance(self._wanted[name], nn.Parameter):
                continue
            shape = self._own_part(name, DenseWeight(self._wanted[name])).shape
            # Ones are for a parameter that the model's own initialisation passes over.
            values = torch.ones(shape, dtype=self._dtype_of(name), device=self._device)
            _assign(self._model, name, values)
        # All ranks draw the same numbers, as they must for what is replicated.
        with seeded(self._device, seed), self._device:
            self._model.initialize_weights()

    def _fill_tied(self, names: list[str], saved: WeightFormat | None) -> dict[str, WeightFormat]:
        """Give one tensor to all these names. If one needs it whole, another's shard is a view."""
        first, *others = self._whole_first(names)
        if saved:
            values = self._own_part(first, saved).dequantize()
            _assign(self._model, first, values.to(self._device, self._dtype_of(first)).contiguous())
        loaded = self._model.get_parameter_or_buffer(first)
        whole: WeightFormat = DenseWeight(loaded.data)
        if first in self._rules:
            # No dummy weight is read for more than its shape, so any value serves.
            whole = saved or DenseWeight(torch.tensor(0.02).expand(self._wanted[first].shape))
        for name in others:
            is_same = self._rules.get(name) == self._rules.get(first)
            _assign(
                self._model, name, loaded if is_same else self._own_part(name, whole).dequantize()
            )
        return {name: whole for name in names if name in self._rules}

    def _whole_first(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: name in self._rules)

    def _own_part(self, name: str, whole: WeightFormat) -> WeightFormat:
        return whole.shard(self._rules[name], self._rank) if name in self._rules else whole

    def _dtype_of(self, name: str) -> torch.dtype:
        return internals.dtype_override(self._model, name) or self._wanted[name].dtype

    def _check_room(self) -> None:
        """Refuse weights that exceed free RAM, which the system would grant and then kill for."""
        firsts = (self._whole_first(names)[0] for names in self._tied_names.values())
        size = sum(self._own_part(name, DenseWeight(self._wanted[name])).nbytes for name in firsts)
        if size > (room := available_memory()):
            raise ConfigError(
                f"there is too little memory: the weights take {gib(size)} in {self._model.dtype}, "
                f"and {gib(room)} is free: choose a smaller model or a 16-bit dtype"
            )


def _refuse_misfit(missing: Collection[str], misshapen: Collection[str]) -> None:
    if missing:
        raise ConfigError(f"it lacks {len(missing)} weights, such as {min(missing)}")
    if misshapen:
        raise ConfigError(f"{min(misshapen)} has another shape than its config says")


def _first_saved(names: Iterable[str], saved: Mapping[str, WeightFormat]) -> WeightFormat | None:
    return next((saved[name] for name in names if name in saved), None)


def _still_tied(names: list[str], saved: Mapping[str, WeightFormat]) -> list[list[str]]:
    """Like transformers, part names that the config ties if they were saved with other values."""
    first = _first_saved(names, saved)
    apart = [
        name
        for name in names
        if first is not None
        and saved.get(name, first) is not first
        and not torch.equal(saved[name].dequantize(), first.dequantize())
    ]
    return [[name for name in names if name not in apart], *([name] for name in apart)]


def _assign(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(getattr(module, own), nn.Parameter) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, requires_grad=False)
    setattr(module, own, values)


def _log_replicated(model: nn.Module, rules: Mapping[str, ShardRule]) -> None:
    whole = {name: p for name, p in model.named_parameters() if name not in rules}
    kinds = {re.sub(r"\.\d+\.", ".*.", name): None for name, p in whole.items() if p.dim() > 1}
    size = gib(sum(parameter.nbytes for parameter in whole.values()))
    logger.info("every rank holds all of the norms and of %s: %s", ", ".join(kinds), size)
