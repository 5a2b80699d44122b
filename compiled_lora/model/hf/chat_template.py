"""Applies a chat template, giving it each message's content in a shape that it can show.

A template is a user's program, so this runs in a sandbox. It needs no torch and no vocabulary.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from jinja2 import TemplateError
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
# Digits, which filters such as `upper`, `indent` and `tojson` leave as they are.
_MARKERS = ("7300915", "7300926")
_UNREAD = "7300937"
"""In a field that no template reads, so only one that prints a whole list shows it."""
_ROLES = ("system", "developer", "user", "assistant", "tool")

Message: TypeAlias = Mapping[str, object]
Part: TypeAlias = Mapping[str, object]


IMAGE: Final[Part] = {"type": "image"}


class Parts(tuple[Part, ...]):
    """A message's content that came as a list: at least one part, each of text or `IMAGE`."""

    __slots__ = ()


class TemplateCall(NamedTuple):
    """A template, and all that it is given."""

    template: str
    messages: Sequence[Message]
    """Each has its role as text. Content is text, `Parts`, or data that is passed on."""
    variables: Mapping[str, object]
    image_placeholder: str | None = None
    """What the text must have for each image, if there are any."""


_Shape: TypeAlias = Callable[[Sequence[Part]], object]
"""Makes a message's content out of its parts."""


def _as_text(parts: Sequence[Part]) -> object:
    return "\n".join(str(part["text"]) for part in parts)


def _as_parts(parts: Sequence[Part]) -> object:
    return list(parts)


def _as_one_part(parts: Sequence[Part]) -> object:
    return [{**parts[0], "text": _as_text(parts)}]


class _Kind(NamedTuple):
    """The messages that a template can be expected to treat alike."""

    role: object
    num_parts: int
    """0 for text, and 2 for several."""

    @property
    def shapes(self) -> list[_Shape]:
        """Those that it may be given, the one in which it came first."""
        return [_as_parts, _as_text, _as_one_part] if self.num_parts else [_as_text, _as_one_part]


class _Showing(NamedTuple):
    """How well a template shows a shape. Greater is better."""

    is_readable: bool
    """Whether the template neither raises nor prints a list as Python or JSON would."""
    num_markers: int
    is_refused: bool = False
    """Whether the template raised on purpose, which tells its user more than a `TypeError`."""


def describe_tool(tool: object) -> object:
    """A tool as plain data. A function becomes its JSON schema, since it cannot cross a pipe."""
    return get_json_schema(tool) if callable(tool) else tool


def has_own_rendering(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether its class, which is then the model's own code, changes how templates are applied."""
    return type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template


def render(call: TemplateCall, renderer: PreTrainedTokenizerBase = _RENDERER) -> str:
    """The text of a conversation, with its special tokens written out."""
    if (placeholder := call.image_placeholder) is None:
        return _render(call, renderer)
    with contextlib.suppress(TemplateError, TypeError):
        text = _render(call, renderer)
        num_written = text.count(placeholder) - str(call.messages).count(placeholder)
        if num_written == sum(map(_count_images, call.messages)):
            return text
    # The template does not show images, so each one's placeholder is given to it as text.
    as_text = {"type": "text", "text": placeholder}
    messages = [
        {**message, "content": Parts(as_text if part == IMAGE else part for part in content)}
        if isinstance(content := message.get("content"), Parts)
        else message
        for message in call.messages
    ]
    return _render(call._replace(messages=messages), renderer)


def _count_images(message: Message) -> int:
    content = message.get("content")
    return content.count(IMAGE) if isinstance(content, Parts) else 0


def _render(call: TemplateCall, renderer: PreTrainedTokenizerBase) -> str:
    shapes = _ShapeFinder(call, renderer).find()
    messages = [_reshaped(message, shapes) for message in call.messages]
    text = _apply(call._replace(messages=messages), renderer)
    if len(text) > MAX_RENDERED_CHARACTERS:
        raise ValueError(f"it wrote more than its limit of {MAX_RENDERED_CHARACTERS:,} characters")
    return text


def _apply(call: TemplateCall, renderer: PreTrainedTokenizerBase) -> str:
    messages: list[Any] = list(call.messages)
    variables: dict[str, Any] = dict(call.variables)
    return str(
        renderer.apply_chat_template(
            messages, chat_template=call.template, tokenize=False, **variables
        )
    )


def _kind_of(message: Message) -> _Kind | None:
    """None if its content is data or has images, and so is passed on as it is."""
    role = message["role"] if message["role"] in _ROLES else "any other"
    match message.get("content"):
        case str():
            return _Kind(role, num_parts=0)
        case Parts() as parts if IMAGE not in parts:
            return _Kind(role, num_parts=min(len(parts), len(_MARKERS)))
    return None


def _reshaped(
    message: Message, shapes: Mapping[_Kind, _Shape], marked: _Kind | None = None
) -> Message:
    """The message in its kind's shape, with markers for its texts if that kind is `marked`."""
    content = message.get("content")
    if (kind := _kind_of(message)) is None:
        return {**message, "content": list(content)} if isinstance(content, Parts) else message
    parts: Sequence[Part] = [{"type": "text", "text": content}]
    if isinstance(content, Parts):
        parts = content
    if kind == marked:
        pairs = zip(parts, _MARKERS, strict=False)
        parts = [{**part, "text": marker, "unread": _UNREAD} for part, marker in pairs]
    return {**message, "content": shapes[kind](parts)}


class _ShapeFinder:
    """Finds, by trying, whether a template takes each kind of content as text or as parts.

    Some take only one of the two, and leave the other out of the prompt without an error. Trials
    use the start of the real conversation, so that they pass a template's checks if it does.
    """

    def __init__(self, call: TemplateCall, renderer: PreTrainedTokenizerBase) -> None:
        kinds = list(map(_kind_of, call.messages))
        self._kinds = [kind for kind in dict.fromkeys(kinds) if kind]
        # Every kind is in it, and it ends as the whole does.
        last = kinds.index(kinds[-1], max(map(kinds.index, set(kinds))))
        variables = {**call.variables, "continue_final_message": False}
        self._trial = TemplateCall(call.template, call.messages[: last + 1], variables)
        self._renderer = renderer

    def find(self) -> dict[_Kind, _Shape]:
        """For each kind, the shape in which it came unless the template shows another better."""
        found: dict[_Kind, _Shape] = {}
        for kind in self._kinds:
            showings: dict[_Shape, _Showing] = {}
            for shape in kind.shapes:
                showings[shape] = self._try(kind, found | {kind: shape})
                if showings[shape] == _Showing(
                    is_readable=True, num_markers=max(kind.num_parts, 1)
                ):
                    break
            found[kind] = max(showings, key=showings.__getitem__)
        return found

    def _try(self, kind: _Kind, known: dict[_Kind, _Shape]) -> _Showing:
        is_refused = False
        # The kinds that have not been tried yet may be what the template raises for.
        for guess in (None, _as_text, _as_one_part):
            shapes = {other: guess or other.shapes[0] for other in self._kinds} | known
            reshaped = [_reshaped(message, shapes, kind) for message in self._trial.messages]
            try:
                text = _apply(self._trial._replace(messages=reshaped), self._renderer)
            except Exception as error:  # templates raise anything
                is_refused |= type(error) is TemplateError
            else:
                return _Showing(_UNREAD not in text, sum(marker in text for marker in _MARKERS))
        return _Showing(is_readable=False, num_markers=0, is_refused=is_refused)
