"""Sorts an adapter's tensors by what their keys say they are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_WRAPPERS = re.compile(
    r"^(_orig_mod\.)?base_model\.model\.|(?<![^.])(_orig_mod|language_model)\.|\.default(?![^.])"
)
_LORA = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)"
    r"\.(?P<role>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)"
    r"(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+?)(\.token_adapter)?\.trainable_tokens_delta")
_OWN_COPY = re.compile(r"\.modules_to_save(?=\.)")
_BASE_COPY = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class SavedTensor(NamedTuple):
    """A tensor, and its key as the adapter spells it."""

    key: str
    tensor: Tensor


@dataclass
class MatchReport:
    """Accounts for every tensor of an adapter: with where it went, or with what is wrong."""

    destinations: dict[str, str] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)
    """For each kind of fault, its examples."""

    def add_fault(self, kind: str, example: str) -> None:
        self.faults.setdefault(kind, []).append(example)

    def check_shape(self, saved: SavedTensor, *shape: int) -> bool:
        """Whether a tensor has this shape. If not, that is a fault."""
        if saved.tensor.shape != shape:
            self.add_fault(
                "shapes that do not fit this base model and the config's rank: "
                "serve it on the model that it was trained on",
                f"{saved.key} is {list(saved.tensor.shape)}, not {list(shape)}",
            )
        return saved.tensor.shape == shape

    def reasons(self) -> list[str]:
        return [
            f"it has {kind} ({len(examples)}, such as {examples[0]})"
            for kind, examples in self.faults.items()
        ]


class LoRALayer(NamedTuple):
    """One of PEFT's wrappers around a module."""

    module: str
    nesting: int = 0
    """How many other wrappers lie outside it."""


@dataclass
class SortedTensors:
    """An adapter's tensors, by their kind."""

    lora: dict[LoRALayer, dict[str, SavedTensor]] = field(default_factory=dict)
    """Then by role, such as lora_A."""
    token_rows: dict[str, SavedTensor] = field(default_factory=dict)
    """By module: those of `trainable_token_indices`."""
    own_copies: dict[str, SavedTensor] = field(default_factory=dict)
    """By parameter: those of `modules_to_save`, which no tied weight shares."""
    base_copies: dict[str, SavedTensor] = field(default_factory=dict)
    """By parameter: those that PEFT loads into the base model itself."""


def plain_key(key: str) -> str:
    """A key without what PEFT, `torch.compile` and multimodal models wrap a name in."""
    return _WRAPPERS.sub("", key)


def sort_tensors(
    tensors: Mapping[str, Tensor], modules_to_save: Sequence[str], report: MatchReport
) -> SortedTensors:
    """Put each tensor under its kind, and report those of a wrong type or given twice."""
    found = SortedTensors()
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or not tensor.is_cpu:
            report.add_fault("tensors that are not dense, in 16, 32 or 64-bit floating point", key)
            continue
        group, name = _place_of(plain_key(key), modules_to_save, found)
        first = group.setdefault(name, SavedTensor(key, tensor))
        if first.key == key:
            continue
        # With resized embeddings, PEFT writes a saved module under two names.
        if torch.equal(first.tensor, tensor):
            report.destinations[key] = f"dropped: it equals {first.key}"
        else:
            report.add_fault("tensors that are given twice, with different values", key)
    return found


def _place_of(
    key: str, modules_to_save: Sequence[str], found: SortedTensors
) -> tuple[dict[str, SavedTensor], str]:
    """The group that a plain key belongs in, and its name there."""
    if match := _LORA.fullmatch(key):
        layer = LoRALayer(match["module"], match["nesting"].count("."))
        role = match["role"].replace("_embedding", "") + (match["bias"] or "")
        return found.lora.setdefault(layer, {}), role
    if match := _TOKENS.fullmatch(key):
        return found.token_rows, match["module"]
    is_listed = any(f"{module}." in key for module in modules_to_save)
    is_own = _OWN_COPY.search(key) or (is_listed and not _BASE_COPY.search(key))
    parameter = _BASE_COPY.sub("", _OWN_COPY.sub("", key))
    return found.own_copies if is_own else found.base_copies, parameter
