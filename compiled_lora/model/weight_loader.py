"""Gives a model that was built on the meta device its values, or one rank's shards of them."""

import logging
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from ..utils.host_memory import available_memory, gib
from ..utils.plural import counted
from .binding import stand_in_for
from .device import seeded
from .formats import DenseWeight, WeightFormat
from .formats.lazy import LazyWeight
from .hf import internals
from .hf.causal_lm import PreTrainedModel
from .hf.linears import find_linears
from .shard import ShardRule

logger = logging.getLogger(__name__)


class WeightLoader:
    """Fills one model. A quantised weight stays so, behind a parameter that stands in for it."""

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        rules: Mapping[str, ShardRule] | None = None,
        rank: int = 0,
        *,
        dequantizes: bool = False,
    ) -> None:
        """With `dequantizes`, every weight gets its values, so the model runs without our ops."""
        self._model = model
        self._device = device
        self._rules = rules or {}
        self._rank = rank
        self._wanted: dict[str, Tensor] = model.state_dict(keep_vars=True)
        """The whole tensors that a checkpoint should have, without values."""
        self._tied_names: dict[Tensor, list[str]] = {}
        for name, tensor in self._wanted.items():
            self._tied_names.setdefault(tensor, []).append(name)
        self._dequantizes = dequantizes
        self._linears = find_linears(model)

    def missing(self, saved: Mapping[str, WeightFormat]) -> set[str]:
        """The model's tensors that a checkpoint lacks. Any one of tied tensors serves for all."""
        absent = (n for n in self._tied_names.values() if saved.keys().isdisjoint(n))
        return {names[0] for names in absent if not internals.may_be_missing(self._model, names[0])}

    def misshapen(self, saved: Mapping[str, WeightFormat]) -> set[str]:
        """A checkpoint's tensors whose shape is not the model's."""
        return {name for name, weight in saved.items() if weight.shape != self._wanted[name].shape}

    def check_fit(self, saved: Mapping[str, WeightFormat]) -> None:
        """Refuse a checkpoint that lacks a weight, or that has one of another shape."""
        if missing := self.missing(saved):
            raise ConfigError(f"it lacks {counted(len(missing), 'weight')}, such as {min(missing)}")
        if misshapen := self.misshapen(saved):
            raise ConfigError(f"{min(misshapen)} has another shape than its config says")

    def check_room(self, saved: Mapping[str, WeightFormat]) -> None:
        """Refuse weights that exceed free RAM, which the system would grant and then kill for."""
        if self._device.type != "cpu":
            return
        size = 0
        for names in self._tied_names.values():
            first = self._whole_first(names)[0]
            weight = self._kept_quantized(names, _first_saved(names, saved))
            size += self._own_part(first, weight or DenseWeight(self._wanted[first])).nbytes
        if size > (room := available_memory()):
            raise ConfigError(
                f"there is too little memory: the weights take {gib(size)} in {self._model.dtype}, "
                f"and {gib(room)} is free: choose a smaller model, a 16-bit dtype or quantization"
            )

    def fill(self, saved: Mapping[str, WeightFormat], seed: int) -> dict[str, WeightFormat]:
        """Load weights that fit, and make up the rest. Returns the divided ones, whole."""
        self.check_room(saved)
        self._initialize([n for n in self._tied_names.values() if saved.keys().isdisjoint(n)], seed)
        unsharded: dict[str, WeightFormat] = {}
        dequantized = []
        for names in self._tied_names.values():
            for tied in _still_tied(names, saved):
                weight = _first_saved(tied, saved)
                if quantized := self._kept_quantized(tied, weight):
                    unsharded |= self._fill_quantized(tied, quantized)
                    continue
                unsharded |= self._fill_tied(tied, weight)
                if isinstance(weight, LazyWeight):
                    dequantized.append(tied[0])
        if dequantized and not self._dequantizes and self._rank == 0:
            logger.info(
                "dequantised %d weights that our quantised ops do not take, such as %s",
                len(dequantized),
                dequantized[0],
            )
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

    def _kept_quantized(self, names: list[str], saved: WeightFormat | None) -> LazyWeight | None:
        """The weight of these tied names, if it is quantised and all are linears or experts."""
        if self._dequantizes or not isinstance(saved, LazyWeight):
            return None
        are_linears = all(
            name in self._linears and not internals.dtype_override(self._model, name)
            for name in names
        )
        return saved if are_linears and len({self._rules.get(n) for n in names}) == 1 else None

    def _fill_quantized(self, names: list[str], whole: LazyWeight) -> dict[str, WeightFormat]:
        rule = self._rules.get(names[0])
        own = whole.shard(rule, self._rank) if rule else whole
        stand_in = stand_in_for(own.load(), self._dtype_of(names[0]))
        for name in names:
            _assign(self._model, name, stand_in)
        return dict.fromkeys(names if rule else (), whole)

    def _fill_tied(self, names: list[str], saved: WeightFormat | None) -> dict[str, WeightFormat]:
        """Give one tensor to all these names. If one needs it whole, another's shard is a view."""
        first, *others = self._whole_first(names)
        if saved:
            values = self._own_values(first, saved)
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

    def _own_values(self, name: str, saved: WeightFormat) -> Tensor:
        if self._device.type == "meta":
            saved = DenseWeight(self._wanted[name].detach())
        elif isinstance(saved, LazyWeight):
            saved = DenseWeight(saved.dequantize())  # which any rule can divide
        return self._own_part(name, saved).dequantize()

    def _dtype_of(self, name: str) -> torch.dtype:
        return internals.dtype_override(self._model, name) or self._wanted[name].dtype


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
        and not _are_equal(saved[name], first)
    ]
    return [[name for name in names if name not in apart], *([name] for name in apart)]


def _are_equal(first: WeightFormat, second: WeightFormat) -> bool:
    if isinstance(first, LazyWeight) or isinstance(second, LazyWeight):
        return False  # rounding has parted them, and the meta device could not compare them
    return torch.equal(first.dequantize(), second.dequantize())


def _assign(model: nn.Module, name: str, values: Tensor) -> None:
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(getattr(module, own), nn.Parameter) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, requires_grad=False)
    setattr(module, own, values)
