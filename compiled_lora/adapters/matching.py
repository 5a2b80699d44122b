"""Matches an adapter's tensors to the model's linears. Every tensor is used, or objected to."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .settings import Settings

_KEY = re.compile(r"(?P<module>.+)\.(?P<part>lora_A|lora_B|base_layer)(\.default)?\.weight")
_WRAPPERS = re.compile(r"^(_orig_mod\.)?base_model\.model\.|(?<![^.])(_orig_mod|language_model)\.")


class Delta(NamedTuple):
    """scale * b a is added to the weight of one linear."""

    a: Tensor
    b: Tensor
    scale: float


def match(
    tensors: Mapping[str, Tensor],
    settings: Settings,
    linears: Mapping[str, Tensor],
    reasons: list[str],
) -> dict[str, Delta]:
    """The delta of each linear that has one. Appends each kind of objection to `reasons` once."""
    faults: dict[str, list[str]] = {}
    parts: dict[str, dict[str, Tensor]] = {}

    def fault(kind: str, example: str) -> None:
        faults.setdefault(kind, []).append(example)

    for key, tensor in tensors.items():
        found = _KEY.fullmatch(key)
        module = _WRAPPERS.sub("", found["module"]) if found else None
        if found is None:
            fault("tensors that are not a linear's lora_A or lora_B", key)
        elif module is None or module not in linears:
            fault("tensors that match no linear of this model", f"{key} {list(tensor.shape)}")
        elif not tensor.is_floating_point():
            fault("tensors that are not floating-point", key)
        elif found["part"] == "base_layer":
            base = linears[module]
            if not torch.equal(tensor.to(base), base):
                fault("saved weights that differ from the base model's", key)
        elif parts.setdefault(module, {}).setdefault(found["part"], tensor) is not tensor:
            fault("tensors that are given twice", key)

    deltas = {}
    for module, pair in parts.items():
        if len(pair) == 1:
            fault("linears with only one of lora_A and lora_B", module)
            continue
        (outputs, inputs), rank = linears[module].shape, settings.rank_of(module)
        for part, shape in (("lora_A", [rank, inputs]), ("lora_B", [outputs, rank])):
            if list(pair[part].shape) != shape:
                fault(
                    "shapes that do not fit this base model and the config's rank",
                    f"{module}.{part} is {list(pair[part].shape)}, not {shape}",
                )
        deltas[module] = Delta(pair["lora_A"], pair["lora_B"], settings.scale_of(module))

    reasons += [f"it has {kind} ({len(all_)}), such as {all_[0]}" for kind, all_ in faults.items()]
    if not faults and not deltas:
        reasons.append("it holds no LoRA tensors")
    return deltas
