"""Relates the names in an adapter, which are those of its trainer's model, to the text model's."""

import itertools
import re
from collections.abc import Callable

from torch import nn

from .hf.build import build_multimodal_skeleton
from .hf.causal_lm import PreTrainedModel
from .hf.internals import key_renamer

_TEXT_MODEL = re.compile(r"(?<![^.])language_model\.")
_HEAD = re.compile(r"^model\.(unembed_tokens|lm_head)(?![^.])")
"""Where trainers that do not use transformers' classes keep the head."""


class ModuleNames:
    """Knows a model's modules by name alone, with those of the multimodal model around it."""

    def __init__(self, model: PreTrainedModel, head: str) -> None:
        """`head` is the name of the head's module."""
        self._head = head
        self._rename: Callable[[str], str] = str
        """From a parameter's name in any release's multimodal model to its name in this one's."""
        self._outside: set[str] = set()
        if (whole := build_multimodal_skeleton(model)) is not None:
            self._rename = key_renamer(whole)
            self._outside = _names(whole) - _names(model) - _text_names(whole)

    def in_text_model(self, name: str) -> str:
        """What the text model calls a module or a parameter, or anything under one."""
        return _HEAD.sub(self._head, _TEXT_MODEL.sub("", f"{name}.")).removesuffix(".")

    def seen_by_peft(self, module: str) -> tuple[str, ...]:
        """What a config may call a module: its name in training, and then any newer one."""
        newer = self._rename(f"{module}.weight").removesuffix(".weight")
        return (module,) if newer == module else (module, newer)

    def is_outside_text_model(self, name: str) -> bool:
        """Whether a module or a parameter is part of a tower or a projector, which text skips."""
        return not self._outside.isdisjoint([*self.seen_by_peft(name), self._rename(name)])


def _text_names(whole: PreTrainedModel) -> set[str]:
    """The names that text passes through: those of the decoder and the head, and all in them."""
    parts = (whole.get_decoder(), whole.get_output_embeddings())
    roots = [name for name, module in whole.named_modules() if module in parts]
    return {
        f"{root}.{name}".strip(".") for root in roots for name in _names(whole.get_submodule(root))
    }


def _names(model: nn.Module) -> set[str]:
    members = itertools.chain(
        model.named_modules(remove_duplicate=False),
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    return {name for name, _ in members}
