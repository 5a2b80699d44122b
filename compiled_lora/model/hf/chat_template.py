"""Applies a chat template, giving it each message's content in a shape that it can show.

A template is a user's program, so this runs in a sandbox. It needs no torch and no vocabulary.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import get_json_schema

MAX_RENDERED_CHARACTERS: Final = 2**25

_ABOUT_THE_WHOLE_CHAT = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
RESERVED_VARIABLES: Final = (
    inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
    - _ABOUT_THE_WHOLE_CHAT
)
"""Arguments that `apply_chat_template` keeps to itself, so no template would see them."""

_RENDERER = PreTrainedTokenizerBase()
# Python's repr and JSON escape the newline, so a template that prints a whole list does not pass.
_MARKERS = ["first\nmarker", "second\nmarker"]


class TextParts(tuple[str, ...]):
    """A message's content that came as a list of text parts."""

    __slots__ = ()


class TemplateCall(NamedTuple):
    """A template, and all that it is given."""

    template: str
    messages: Sequence[Mapping[str, object]]
    """Each has its role as text. Content is text, `TextParts`, or data that is passed on."""
    variables: Mapping[str, object]


_Shape: TypeAlias = Callable[[Sequence[str]], object]
"""Makes a message's content out of its texts."""


def _as_text(texts: Sequence[str]) -> object:
    return "\n".join(texts)


def _as_parts(texts: Sequence[str]) -> object:
    return [{"type": "text", "text": text} for text in texts]


def _as_one_part(texts: Sequence[str]) -> object:
    return _as_parts(["\n".join(texts)])


def describe_tool(tool: object) -> object:
    """A tool as plain data. A function becomes its JSON schema, since it cannot cross a pipe."""
    return get_json_schema(tool) if callable(tool) else tool


def render(call: TemplateCall) -> str:
    """The text of a conversation, with its special tokens written out."""
    shapes = _ShapeFinder(call)
    text = _apply(call._replace(messages=[shapes.fit(message) for message in call.messages]))
    if len(text) > MAX_RENDERED_CHARACTERS:
        raise ValueError(f"it wrote more than its limit of {MAX_RENDERED_CHARACTERS:,} characters")
    return text


def _apply(call: TemplateCall) -> str:
    messages: list[Any] = list(call.messages)
    variables: dict[str, Any] = dict(call.variables)
    return str(
        _RENDERER.apply_chat_template(
            messages, chat_template=call.template, tokenize=False, **variables
        )
    )


class _ShapeFinder:
    """Finds, by trying, whether a template takes each role's content as text or as parts.

    Some take only one of the two, and leave the other out of the prompt without an error.
    """

    def __init__(self, call: TemplateCall) -> None:
        variables = {k: v for k, v in call.variables.items() if k not in _ABOUT_THE_WHOLE_CHAT}
        self._trial = TemplateCall(call.template, [], variables)
        self._shape_for = functools.cache(self._find_shape)

    def fit(self, message: Mapping[str, object]) -> Mapping[str, object]:
        """The message as it came if the template can show that, and otherwise converted."""
        match message.get("content"):
            case str(text):
                content = self._shape_for(message["role"], _as_text)([text])
            case TextParts() as texts:
                content = self._shape_for(message["role"], _as_parts)(texts)
            case _:
                return message
        return {**message, "content": content}

    def _find_shape(self, role: object, given: _Shape) -> _Shape:
        candidates = dict.fromkeys([given, _as_text, _as_one_part])
        return next((shape for shape in candidates if self._shows(role, shape)), _as_text)

    def _shows(self, role: object, shape: _Shape) -> bool:
        def filler(other: str) -> Mapping[str, object]:
            return self.fit({"role": other, "content": "text"})

        marked = {"role": role, "content": shape(_MARKERS)}
        # In an order that even a strict template accepts.
        match role:
            case "user":
                messages: list[Mapping[str, object]] = [marked]
            case "assistant":
                messages = [filler("user"), marked]
            case "system" | "developer":
                messages = [marked, filler("user")]
            case _:
                messages = [filler("user"), filler("assistant"), marked]
        try:
            text = _apply(self._trial._replace(messages=messages))
        except Exception:  # whatever the template raises, it does not take this shape
            return False
        return all(marker in text for marker in _MARKERS)
