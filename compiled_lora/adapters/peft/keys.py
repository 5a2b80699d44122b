"""Sorts an adapter's tensors by what their keys say they are."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ...errors import quote
from ...model.names import ModuleNames
from .config import PeftConfig

MAX_KEY_LENGTH: Final = 512
NOT_SERVED: Final = "not used: no request passes through this part of the model"
FOR_TRAINING: Final = "not used: it acts only in training"
SUPERSEDED: Final = "superseded by another copy of the same weight"
EQUALS_BASE: Final = "dropped: it equals the base model's"
CLASSIFIERS: Final = ("score", "classifier")
"""What transformers' models for sequence classification call their last linear."""

_WRAPPERS = re.compile(
    r"^(_orig_mod\.)?base_model\.model\.|\.default(?![^.])"
    r"|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_LORA = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)"
    r"\.(?P<role>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)"
    r"(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+?)(\.token_adapter)?\.trainable_tokens_delta")
_TRAINING_STATE = re.compile(r"(?P<module>.+?)\.lora_(velora_embed|monteclora_sampler\.\w+)")
_OWN_COPY = re.compile(r"\.modules_to_save(?=\.)")
_BASE_COPY = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
_REPLACED_COPY = re.compile(r"\.original_module(?=\.)")
_UNTRAINED_CLASSIFIER = re.compile(r"\.(score|classifier)\.original_module\.")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class SavedTensor(NamedTuple):
    """A tensor, and its key as the adapter spells it."""

    key: str
    tensor: Tensor
    module_names: tuple[str, ...]
    """What the config may call its module."""

    def parameter_names(self, parameter: str) -> tuple[str, ...]:
        """What the config may call a parameter of its module, given the text model's name."""
        return tuple(f"{name}.{parameter.rpartition('.')[2]}" for name in self.module_names)


@dataclass
class MatchReport:
    """Accounts for every tensor of an adapter: with where it went, or with what is wrong."""

    destinations: dict[str, str] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)
    """For each kind of fault, its examples."""

    def add_fault(self, kind: str, example: str) -> None:
        self.faults.setdefault(kind, []).append(example)

    def add_unmatched(self, saved: SavedTensor) -> None:
        kind = "tensors that match nothing that adapters may change in this model"
        self.add_fault(kind, f"{saved.key} {list(saved.tensor.shape)}")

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
    """An adapter's tensors for the text model or for the tower, by kind, and under its names."""

    device: torch.device
    """Where they all are, and so where the adapter's deltas are worked out."""
    lora: dict[LoRALayer, dict[str, SavedTensor]] = field(default_factory=dict)
    """Then by role, such as lora_A."""
    token_rows: dict[str, SavedTensor] = field(default_factory=dict)
    """By module: those of `trainable_token_indices`."""
    own_copies: dict[str, SavedTensor] = field(default_factory=dict)
    """By parameter: those of `modules_to_save`, which no tied weight shares."""
    base_copies: dict[str, SavedTensor] = field(default_factory=dict)
    """By parameter: those that PEFT loads into the base model itself."""

    def copies(self, report: MatchReport) -> dict[str, SavedTensor]:
        """By parameter, the copy that takes effect."""
        for name in self.base_copies.keys() & self.own_copies.keys():
            report.destinations[self.base_copies[name].key] = SUPERSEDED
        return self.base_copies | self.own_copies


class KeyKind(Enum):
    """What a key says of its tensor."""

    LORA = auto()
    TOKEN_ROWS = auto()
    TRAINING_STATE = auto()
    OWN_COPY = auto()
    BASE_COPY = auto()
    COPY = auto()
    """A whole parameter, of which the key does not say whose it is."""


class ParsedKey(NamedTuple):
    """The parts of a key, with the names that the trainer's model had."""

    kind: KeyKind
    module: str
    member: str = ""
    """A role, such as lora_A, or the name of a parameter in its module."""
    nesting: int = 0

    @property
    def is_copy(self) -> bool:
        return self.kind in (KeyKind.OWN_COPY, KeyKind.BASE_COPY, KeyKind.COPY)

    @property
    def target(self) -> str:
        """The parameter that it is a copy of, or else its module."""
        return f"{self.module}.{self.member}" if self.is_copy else self.module


def plain_key(key: str) -> str:
    """A key without what PEFT and torch's wrappers add to a name."""
    return _WRAPPERS.sub("", key)


@functools.lru_cache(maxsize=2**13)  # a model's adapters mostly have the same keys
def parse_key(key: str) -> ParsedKey:
    key = plain_key(key)
    if match := _LORA.fullmatch(key):
        role = match["role"].replace("_embedding", "") + (match["bias"] or "")
        return ParsedKey(KeyKind.LORA, match["module"], role, match["nesting"].count("."))
    if match := _TOKENS.fullmatch(key):
        return ParsedKey(KeyKind.TOKEN_ROWS, match["module"])
    if match := _TRAINING_STATE.fullmatch(key):
        return ParsedKey(KeyKind.TRAINING_STATE, match["module"])
    module, _, parameter = _BASE_COPY.sub("", _OWN_COPY.sub("", key)).rpartition(".")
    if _OWN_COPY.search(key):
        return ParsedKey(KeyKind.OWN_COPY, module, parameter)
    return ParsedKey(
        KeyKind.BASE_COPY if _BASE_COPY.search(key) else KeyKind.COPY, module, parameter
    )


def sort_tensors(
    tensors: Mapping[str, Tensor], config: PeftConfig, names: ModuleNames, report: MatchReport
) -> tuple[SortedTensors, SortedTensors]:
    """Sort the tensors of the text model, and those of the tower. Report any that are faulty."""
    devices = (tensor.device for tensor in tensors.values() if not tensor.is_meta)
    found = SortedTensors(next(devices, torch.device("cpu")))
    for_tower = SortedTensors(found.device)
    seen_by_peft = functools.cache(names.seen_by_peft)
    name_in_tower = functools.cache(names.in_tower)
    keys = _parse_used_keys(tensors, config, names, report)
    # A head that `ensure_weight_tying` wraps is not in `modules_to_save`, but has these keys.
    wrapped = {parsed.module for key, parsed in keys.items() if _REPLACED_COPY.search(key)}
    for key, parsed in keys.items():
        saved = SavedTensor(key, tensors[key], seen_by_peft(parsed.module))
        if not _is_dense_float(saved.tensor):
            report.add_fault("tensors that are not dense, in 16, 32 or 64-bit floating point", key)
            continue
        if parsed.kind is KeyKind.COPY and (
            parsed.module in wrapped or config.saved_module(saved.module_names)
        ):
            parsed = parsed._replace(kind=KeyKind.OWN_COPY)
        if in_tower := name_in_tower(parsed.target):
            group, name = _place_of(parsed, in_tower, for_tower)
        else:
            group, name = _place_of(parsed, names.in_text_model(parsed.target), found)
        first = group.setdefault(name, saved)
        if first is saved:
            continue
        # With resized embeddings, PEFT writes a saved module under two names.
        if torch.equal(first.tensor, saved.tensor):
            report.destinations[key] = f"dropped: it equals {first.key}"
        else:
            report.add_fault("tensors that are given twice, with different values", key)
    return found, for_tower


def _parse_used_keys(
    tensors: Mapping[str, Tensor], config: PeftConfig, names: ModuleNames, report: MatchReport
) -> dict[str, ParsedKey]:
    """The keys of the tensors that may have an effect. The report accounts for the others."""
    is_served = functools.cache(names.is_served)
    keys = {}
    for key in tensors:
        if len(key) > MAX_KEY_LENGTH or not key.isprintable():
            kind = f"keys that are not printable, or have over {MAX_KEY_LENGTH} characters"
            report.add_fault(kind, quote(key))
        else:
            keys[key] = parse_key(key)
    adapted = {parsed.module for parsed in keys.values() if parsed.kind is KeyKind.LORA}
    skips_head = config.task in ("classify", "embed")
    used = {}
    for key, parsed in keys.items():
        if parsed.kind is KeyKind.TRAINING_STATE and parsed.module not in adapted:
            report.add_fault("tensors for the training of modules that have no LoRA", key)
        elif parsed.kind is KeyKind.TRAINING_STATE or _UNTRAINED_CLASSIFIER.search(key):
            report.destinations[key] = FOR_TRAINING
        elif not is_served(parsed.target) or (skips_head and names.is_in_head(parsed.target)):
            report.destinations[key] = NOT_SERVED
        else:
            used[key] = parsed
    return used


def _is_dense_float(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in _DTYPES and not tensor.is_meta


def _place_of(
    parsed: ParsedKey, target: str, found: SortedTensors
) -> tuple[dict[str, SavedTensor], str]:
    """The group that a key belongs in, and its name there."""
    match parsed.kind:
        case KeyKind.LORA:
            return found.lora.setdefault(LoRALayer(target, parsed.nesting), {}), parsed.member
        case KeyKind.TOKEN_ROWS:
            return found.token_rows, target
        case KeyKind.OWN_COPY:
            return found.own_copies, target
    return found.base_copies, target
