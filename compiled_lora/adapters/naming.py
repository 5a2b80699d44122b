"""Finds the rows of the model's sites that a module's name in an adapter stands for."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..targets import Targets
from .settings import Settings

_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<index>\d{1,6})\.(?P<linear>\w+)\.weight")
# One expert's linear: the parameter that holds it since transformers 5, and which half of it.
_EXPERT_LINEARS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Part(NamedTuple):
    """Rows of a site. A module's outputs are its parts, end to end."""

    site: int
    rows: slice
    expert: int | None = None


class Directory:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._parts: dict[str, list[Part]] = {}
        for index, site in enumerate(targets.sites):
            if site.weight.dim() > 1:
                rows = slice(0, site.weight.shape[-2])
                self._parts.setdefault(site.name, []).append(Part(index, rows))

    def parameter(self, module: str, nesting: int, deepest: int, settings: Settings) -> str | None:
        """PEFT wraps a module once for each targeted parameter, the first of them innermost."""
        own = [f"{module}.{name}" for name in self._targets.parameters.get(module, ())]
        candidates = [name for name in own if name in self._parts]
        if len(candidates) <= 1 and not deepest:
            return candidates[0] if candidates else f"{module}.weight"
        targeted = [name for name in own if settings.targets_parameter(name)] or candidates
        return targeted[deepest - nesting] if len(targeted) == deepest + 1 else None

    def find(self, parameter: str) -> Sequence[Part]:
        """Empty if the model has nothing of that name."""
        name = parameter if parameter in self._parts else self._targets.rename(parameter)
        return self._parts.get(name) or self._one_expert(name) or self._fused_otherwise(name)

    def _one_expert(self, name: str) -> Sequence[Part]:
        if (match := _EXPERT.fullmatch(name)) and match["linear"] in _EXPERT_LINEARS:
            parameter, half = _EXPERT_LINEARS[match["linear"]]
            parts = self._parts.get(f"{match['experts']}.{parameter}", [])
            expert = int(match["index"])
            halves = 2 if parameter == "gate_up_proj" else 1
            if len(parts) == halves and expert < len(self._targets.sites[parts[0].site].weight):
                return [parts[half]._replace(expert=expert)]
        return ()

    def _fused_otherwise(self, name: str) -> Sequence[Part]:
        """The adapter has one linear where the model has several, or the reverse."""
        parent, _, linear = name.removesuffix(".weight").rpartition(".")
        if linear in _FUSED:
            found = [self._parts.get(f"{parent}.{own}.weight") for own in _FUSED[linear]]
            return [parts[0] for parts in found if parts] if all(found) else ()
        for fused, members in _FUSED.items():
            if linear in members and (parts := self._parts.get(f"{parent}.{fused}.weight")):
                site, rows, _ = parts[0]
                widths = (
                    self._targets.attention_widths if len(members) == 3 else [rows.stop // 2] * 2
                )
                starts, index = [0, *itertools.accumulate(widths)], members.index(linear)
                return [Part(site, slice(starts[index], starts[index + 1]))]
        return ()
