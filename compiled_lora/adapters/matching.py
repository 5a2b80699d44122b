"""Matches an adapter's tensors to the model. Every tensor is used, or objected to."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..ops.layout import MAX_RANK
from ..targets import Site, Targets
from .deltas import Deltas, Factor, Pair, differing_rows, dora_gain
from .keys import Entry, Ledger, sort_tensors
from .naming import Directory, Part
from .pairs import read_pair
from .settings import Settings
from .vocabulary import take_vocabulary

_UNMATCHED = "tensors that match nothing that adapters may change in this model"


def match(
    tensors: Mapping[str, Tensor], settings: Settings, targets: Targets, ledger: Ledger
) -> Deltas:
    found = sort_tensors(tensors, settings.saved_modules, ledger)
    deltas, head_pair = take_vocabulary(found, settings, targets, ledger)
    matcher = _Matcher(settings, targets, ledger, deltas)
    for name, entry in found.base_copies.items():
        if name in found.own_copies:
            ledger.placed[entry.key] = "superseded by another copy of the same weight"
    for name, entry in (found.base_copies | found.own_copies).items():
        matcher.add_saved(name, entry)
    for entry in found.token_rows.values():
        ledger.fault(_UNMATCHED, entry.key)

    deepest: dict[str, int] = {}
    for module, nesting in found.lora:
        deepest[module] = max(nesting, deepest.get(module, 0))
    for (module, nesting), roles in found.lora.items():
        parameter = matcher.directory.parameter(module, nesting, deepest[module], settings)
        matcher.add_lora(parameter, roles)
    if head_pair:
        matcher.add_pair(head_pair, matcher.directory.find(targets.head.name))
    return deltas


class _Matcher:
    def __init__(
        self, settings: Settings, targets: Targets, ledger: Ledger, deltas: Deltas
    ) -> None:
        self.directory = Directory(targets)
        self._settings, self._targets, self._ledger, self._deltas = (
            settings,
            targets,
            ledger,
            deltas,
        )
        self._saved_weights: dict[int, Tensor] = {}
        self._sites_of: dict[str, list[int]] = {}
        for index, site in enumerate(targets.sites):
            for name in (site.name, site.bias_name) if site.bias is not None else (site.name,):
                self._sites_of.setdefault(name, []).append(index)

    def add_lora(self, parameter: str | None, roles: Mapping[str, Entry]) -> None:
        key, tensor = next(iter(roles.values()))
        if parameter is None:
            self._ledger.fault("nested tensors that its target_parameters do not explain", key)
        elif not (parts := self.directory.find(parameter)):
            self._ledger.fault(_UNMATCHED, f"{key} {list(tensor.shape)}")
        else:
            site = self._targets.sites[parts[0].site]
            experts = (
                len(site.weight) if site.weight.dim() == 3 and parts[0].expert is None else None
            )
            shape = (sum(p.rows.stop - p.rows.start for p in parts), site.weight.shape[-1], experts)
            # PEFT's patterns see a parameter's name if it was targeted as one, else its module's.
            by_name = experts or self._settings.targets_parameter(parameter)
            name = parameter if by_name else parameter.removesuffix(".weight")
            if pair := read_pair(roles, name, shape, self._settings, self._ledger):
                self._ledger.placed |= {e.key: f"LoRA on {site.name}" for e in roles.values()}
                self.add_pair(pair, parts)

    def add_pair(self, whole: Pair, parts: Sequence[Part]) -> None:
        done = 0
        for index, rows, expert in parts:
            site, change = self._targets.sites[index], self._deltas.change(index)
            pair = whole.rows(slice(done, done := done + rows.stop - rows.start))
            cells = (rows,) if expert is None else (expert, rows)
            self._deltas.adapted.add(site.name)
            change.factors.append(Factor(pair.a, pair.b, pair.scale, rows, expert))
            if pair.bias is not None:
                self._bias(index)[cells] += pair.bias.float() * pair.scale
            if pair.magnitude is not None:
                gain = dora_gain(self._saved_weights.get(index, site.values(expert))[rows], pair)
                if change.gain is None:
                    change.gain = torch.zeros(site.weight.shape[:-1])
                change.gain[cells] = gain
                if site.bias is not None:  # DoRA leaves the bias unscaled
                    self._bias(index)[cells] -= gain * site.bias[cells].float().cpu()

    def add_saved(self, name: str, entry: Entry) -> None:
        """A whole parameter, from `modules_to_save` or `bias`."""
        if (base := self._targets.parameter(name)) is None:
            base = self._targets.parameter(name := self._targets.rename(name))
        if base is None:
            self._ledger.fault(_UNMATCHED, f"{entry.key} {list(entry.tensor.shape)}")
        elif not self._ledger.fits(entry, *base.shape):
            return
        elif not len(differing_rows(entry.tensor, base)):
            self._ledger.placed[entry.key] = "dropped: it equals the base model's"
        elif name not in self._sites_of:
            self._ledger.fault(_UNMATCHED, entry.key)
        else:
            self._ledger.placed[entry.key] = f"replaces {name}"
            self._deltas.replaced.add(name)
            for index in self._sites_of[name]:
                self._replace(index, self._targets.sites[index], name, entry)

    def _replace(self, index: int, site: Site, name: str, entry: Entry) -> None:
        saved = entry.tensor
        if site.weight.dim() == 1:
            self._deltas.change(index).gain = saved
        elif site.bias is not None and name == site.bias_name:
            own = saved.narrow(-1, site.first_row, site.bias.shape[-1])
            self._bias(index).add_(own.float() - site.bias.float().cpu())
        elif site.weight.dim() == 2 and min(site.weight.shape) <= MAX_RANK:
            # The difference is a LoRA of full rank.
            saved = self._saved_weights[index] = saved.T if site.transposed else saved
            difference, eye = saved.float() - site.weight.float().cpu(), torch.eye(min(saved.shape))
            a, b = (difference, eye) if len(eye) == len(saved) else (eye, difference)
            self._deltas.change(index).factors.append(Factor(a, b, 1.0))
        else:
            kind = f"whole experts, or linears of a rank above {MAX_RANK}: merge it into the model"
            self._ledger.fault(kind, entry.key)

    def _bias(self, index: int) -> Tensor:
        change = self._deltas.change(index)
        if change.bias is None:
            change.bias = torch.zeros(self._targets.sites[index].weight.shape[:-1])
        return change.bias
