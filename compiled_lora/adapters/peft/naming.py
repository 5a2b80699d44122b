"""Finds the outputs of the model's sites that a module's name in an adapter stands for."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...model.spec import SiteKind
from ...model.targets import AdapterTargets
from .config import PeftConfig
from .keys import LoRALayer, SavedTensor

_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<index>\d{1,6})\.(?P<linear>\w+)\.weight")
# One expert's linear: the parameter that holds it since transformers 5, and which half of it.
_EXPERT_LINEARS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class SiteOutputs(NamedTuple):
    """Some outputs of a site. Those of an adapter's module are one or more of these, end to end."""

    site_index: int
    outputs: slice
    expert: int | None = None

    @property
    def num_outputs(self) -> int:
        return int(self.outputs.stop - self.outputs.start)


class SiteIndex:
    """Looks sites up by the names that adapters use, which need not be the model's own."""

    def __init__(self, targets: AdapterTargets) -> None:
        self._targets = targets
        self._by_parameter: dict[str, list[SiteOutputs]] = {}
        for index, site in enumerate(targets.sites):
            if site.kind is not SiteKind.NORM:
                outputs = SiteOutputs(index, slice(0, site.out_features))
                self._by_parameter.setdefault(site.name, []).append(outputs)

    def parameter_of(
        self, layer: LoRALayer, saved: SavedTensor, max_nesting: int, config: PeftConfig
    ) -> str | None:
        """The parameter that a wrapper's tensor adapts, or None if the config does not explain it.

        PEFT wraps a module once for each targeted parameter, the first of them innermost.
        """
        own = self._targets.parameters_of(layer.module)
        candidates = [name for name in own if name in self._by_parameter]
        if len(candidates) <= 1 and not max_nesting:
            return candidates[0] if candidates else f"{layer.module}.weight"
        targeted = [name for name in own if config.targets_parameter(saved.parameter_names(name))]
        targeted = targeted or candidates
        return targeted[max_nesting - layer.nesting] if len(targeted) == max_nesting + 1 else None

    def find(self, parameter: str) -> Sequence[SiteOutputs]:
        """The outputs that a parameter's name stands for; none if the model has nothing like it."""
        name = parameter if parameter in self._by_parameter else self._targets.rename(parameter)
        return self._by_parameter.get(name) or self._one_expert(name) or self._fused_otherwise(name)

    def _one_expert(self, name: str) -> Sequence[SiteOutputs]:
        """The adapter has a linear for each expert, where the model stacks them."""
        match = _EXPERT.fullmatch(name)
        if not match or match["linear"] not in _EXPERT_LINEARS:
            return ()
        parameter, half = _EXPERT_LINEARS[match["linear"]]
        halves = self._by_parameter.get(f"{match['experts']}.{parameter}", [])
        if len(halves) != (2 if parameter == "gate_up_proj" else 1):
            return ()
        expert = int(match["index"])
        site = self._targets.sites[halves[half].site_index]
        return [halves[half]._replace(expert=expert)] if expert < site.num_experts else ()

    def _fused_otherwise(self, name: str) -> Sequence[SiteOutputs]:
        """The adapter has one linear where the model has several, or the reverse."""
        parent, _, linear = name.removesuffix(".weight").rpartition(".")
        if linear in _FUSED:
            found = [self._by_parameter.get(f"{parent}.{own}.weight") for own in _FUSED[linear]]
            return [outputs[0] for outputs in found if outputs] if all(found) else ()
        for fused, members in _FUSED.items():
            if linear in members and (
                found_fused := self._by_parameter.get(f"{parent}.{fused}.weight")
            ):
                (whole,) = found_fused
                is_qkv = fused == "qkv_proj"
                widths = self._targets.qkv_widths if is_qkv else [whole.num_outputs // 2] * 2
                starts = [0, *itertools.accumulate(widths)]
                member = members.index(linear)
                return [whole._replace(outputs=slice(starts[member], starts[member + 1]))]
        return ()
