"""Sorts an adapter's tensors by what their names say they are."""

import re
from collections.abc import Mapping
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


class Entry(NamedTuple):
    key: str
    tensor: Tensor


@dataclass
class Ledger:
    """Every tensor ends up here: with where it went, or with what is wrong."""

    placed: dict[str, str] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)

    def fault(self, kind: str, example: str) -> None:
        self.faults.setdefault(kind, []).append(example)

    def fits(self, entry: Entry, *shape: int) -> bool:
        if entry.tensor.shape != shape:
            self.fault(
                "shapes that do not fit this base model and the config's rank: "
                "serve it on the model that it was trained on",
                f"{entry.key} is {list(entry.tensor.shape)}, not {list(shape)}",
            )
        return entry.tensor.shape == shape

    def reasons(self) -> list[str]:
        return [
            f"it has {kind} ({len(all_)}, such as {all_[0]})" for kind, all_ in self.faults.items()
        ]


class Sorted(NamedTuple):
    lora: dict[tuple[str, int], dict[str, Entry]]
    """By module and by how many of PEFT's wrappers lie outside its own; then by role."""
    token_rows: dict[str, Entry]
    """By module."""
    own_copies: dict[str, Entry]
    """By parameter: those of `modules_to_save`, which no tied weight shares."""
    base_copies: dict[str, Entry]
    """By parameter: those that PEFT loads into the base model itself."""


def plain_key(key: str) -> str:
    """Without what PEFT, `torch.compile` and multimodal models wrap a name in."""
    return _WRAPPERS.sub("", key)


def sort_tensors(tensors: Mapping[str, Tensor], saved_modules: list[str], ledger: Ledger) -> Sorted:
    found = Sorted({}, {}, {}, {})
    for key, tensor in tensors.items():
        name = plain_key(key)
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or not tensor.is_cpu:
            ledger.fault("tensors that are not dense, in 16, 32 or 64-bit floating point", key)
            continue
        if match := _LORA.fullmatch(name):
            group = found.lora.setdefault((match["module"], match["nesting"].count(".")), {})
            name = match["role"].replace("_embedding", "") + (match["bias"] or "")
        elif match := _TOKENS.fullmatch(name):
            group, name = found.token_rows, match["module"]
        else:
            is_listed = any(f"{module}." in name for module in saved_modules)
            is_own = _OWN_COPY.search(name) or (is_listed and not _BASE_COPY.search(name))
            group = found.own_copies if is_own else found.base_copies
            name = _BASE_COPY.sub("", _OWN_COPY.sub("", name))
        if (first := group.setdefault(name, Entry(key, tensor))).key == key:
            continue
        # With resized embeddings, PEFT writes a saved module under two names.
        if torch.equal(first.tensor, tensor):
            ledger.placed[key] = f"dropped: it equals {first.key}"
        else:
            ledger.fault("tensors that are given twice, with different values", key)
    return found
