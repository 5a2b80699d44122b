"""Relates the names in an adapter, which are those of its trainer's model, to the text model's."""

import copy
import itertools
import re
from collections.abc import Callable, Collection
from typing import Self

from torch import nn

from .hf.causal_lm import PreTrainedModel
from .hf.internals import key_renamer
from .hf.multimodal import WholeModel, names_in_whole_model, whole_model_of

_TEXT_MODEL = re.compile(r"(?<![^.])language_model\.")
_HEAD = re.compile(r"^model\.(unembed_tokens|lm_head)(?![^.])")
"""Where trainers that do not use transformers' classes keep the head."""


class ModuleNames:
    """Knows a model's modules by name alone, with those of the multimodal model around it."""

    def __init__(self, model: PreTrainedModel, head: str, tower: Collection[str] = ()) -> None:
        """`head` is the name of the head's module. `tower` has those that images pass through."""
        self._head = head
        self._rename: Callable[[str], str] = str
        """From a parameter's name in any release's multimodal model to its name in this one's."""
        self._outside: set[str] = set()
        self._prefixes: dict[str, str] = {}
        """From where the multimodal model has the body and the head to where this one has."""
        if whole := whole_model_of(model):
            self._rename = key_renamer(whole.model)
            self._outside = _names(whole.model) - _names(model) - _text_names(whole)
            self._prefixes = whole.text_prefixes(model)
        self._tower = self._outside.intersection(tower)
        self._from_text_to_whole = names_in_whole_model(model)
        self._is_of_body = False
        self._body_prefixes: dict[str, str] = {}
        """From the start of a name in a model with no head to what one with a head puts first."""
        for outer in (model, whole.model) if whole else (model,):
            if outer.base_model is not outer:
                starts = map(_start_of, _names(outer.base_model))
                self._body_prefixes |= dict.fromkeys(starts, f"{outer.base_model_prefix}.")

    def of_body(self) -> Self:
        """These names, for an adapter that may have been trained on `AutoModel`, with no head."""
        names = copy.copy(self)
        names._is_of_body = True  # noqa: SLF001
        return names

    def in_text_model(self, name: str) -> str:
        """What the text model calls a module or a parameter, or anything under one."""
        path = f"{self._beside_head(name)}."
        for old, new in self._prefixes.items():
            if path.startswith(old):
                return (new + path.removeprefix(old)).removesuffix(".")
        return _HEAD.sub(self._head, _TEXT_MODEL.sub("", path)).removesuffix(".")

    def in_whole_model(self, name: str) -> str:
        """Likewise for the multimodal model, of its text model or of its tower."""
        return self.in_tower(name) or self._from_text_to_whole(self.in_text_model(name))

    def seen_by_peft(self, module: str) -> tuple[str, ...]:
        """What a config may call a module: its name in training, and then any newer one."""
        newer = self._rename(f"{module}.weight").removesuffix(".weight")
        return (module,) if newer == module else (module, newer)

    def is_served(self, name: str) -> bool:
        """False for a module or a parameter of a tower or a connector that is not loaded."""
        return self._outside.isdisjoint(self._spellings(name)) or bool(self.in_tower(name))

    def in_tower(self, name: str) -> str | None:
        """What the multimodal model calls a module or a parameter, if images pass through it."""
        spellings = self._spellings(name) if self._tower else ()
        return next((each for each in spellings if each in self._tower), None)

    def is_in_head(self, name: str) -> bool:
        """Whether it is the linear that gives the tokens' logits, or a parameter of that."""
        return f"{self.in_text_model(name)}.".startswith(f"{self._head}.")

    def _spellings(self, name: str) -> tuple[str, ...]:
        name = self._beside_head(name)
        return (*self.seen_by_peft(name), self._rename(name))

    def _beside_head(self, name: str) -> str:
        """A name as a model that has a head spells it."""
        return self._body_prefixes.get(_start_of(name), "") + name if self._is_of_body else name


def _start_of(name: str) -> str:
    """Two parts, since `language_model` alone starts names both with a head and without."""
    return ".".join(name.split(".", 2)[:2])


def _text_names(whole: WholeModel) -> set[str]:
    """The names that text passes through: those of the decoder and the head, and all in them."""
    return {
        f"{root}.{name}".strip(".")
        for root in (whole.body_name, whole.head_name)
        for name in _names(whole.model.get_submodule(root))
    }


def _names(model: nn.Module) -> set[str]:
    members = itertools.chain(
        model.named_modules(remove_duplicate=False),
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    return {name for name, _ in members}
