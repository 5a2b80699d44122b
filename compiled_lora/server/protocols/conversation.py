"""The fields that every protocol's conversations have, and the chat that they make."""

import abc
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import (
    Annotated,
    ClassVar,
    Final,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
)

from pydantic import AfterValidator, Field, Tag
from pydantic_core import PydanticCustomError

from ...api.chat_template import is_jinja
from ...api.parser_names import AUTO
from ...api.request import Chat, ReplyOptions, Tool, image_parts
from ...errors import quote
from ..messages import ApiError
from .body import MAX_BYTES_WITH_IMAGES, Body, Json, ListOf, at_most, chosen_by
from .config import ProtocolConfig
from .generation import MAX_ENTRIES

MAX_TOOLS: Final = 1024

ToolName: TypeAlias = Annotated[str, Field(pattern=r'^[^\s\x00-\x1f"\\<>\[\]{}]{1,128}$')]
"""One that every format can write as it is."""
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _check_scalar(value: object) -> object:
    if isinstance(value, list | dict):
        raise PydanticCustomError("scalar_type", "Input should be a number, a boolean or text")
    return value


def _form_of_choice(value: object) -> str | None:
    if isinstance(value, dict):
        return "<subset>" if value.get("type") == "allowed_tools" else "<named>"
    return "<mode>" if isinstance(value, str) else None


_Named = TypeVar("_Named")
_Subset = TypeVar("_Subset")
ToolChoiceOf: TypeAlias = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<mode>")]
    | Annotated[_Named, Tag("<named>")]
    | Annotated[_Subset, Tag("<subset>")],
    chosen_by(_form_of_choice, "auto, none, required, or an object that names a function"),
]
"""OpenAI's `tool_choice`, given a route's own forms for one tool and for some."""
_TemplateVariables: TypeAlias = Annotated[
    dict[str, Annotated[object, AfterValidator(_check_scalar)]], at_most(MAX_ENTRIES)
]


class Function(Body):
    """A tool, as chat completions describe it. The other protocols add to that."""

    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_template(self) -> Json:
        described = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": described | {"parameters": self._schema()}}

    def for_reply(self) -> Tool:
        return Tool(self.name, self._schema(), bool(self.strict))

    def _schema(self) -> Json:
        return self.parameters or {"type": "object", "properties": {}}


class ToolChoice(NamedTuple):
    """Which tools a reply may call."""

    mode: str = "auto"
    """Or `none`, or `required`."""
    names: Sequence[str] | None = None
    """If not all."""
    is_parallel: bool = True


class Conversation(NamedTuple):
    """What a protocol's own fields come to."""

    messages: Sequence[Json]
    """As chat completions have them."""
    functions: Sequence[Function] = ()
    tool_choice: ToolChoice = ToolChoice()
    variables: Mapping[str, object] = {}
    """For the template. Those that are None are left to its defaults."""
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    knows_reasoning: bool = True
    """Whether the client is sure to look for reasoning in a place of its own."""


class ConversationFields(Body):
    """The part of a request that becomes a `Chat`."""

    max_bytes: ClassVar[int] = MAX_BYTES_WITH_IMAGES

    chat_template: str | None = None
    chat_template_kwargs: _TemplateVariables | None = None
    documents: ListOf[dict[str, str]] | None = None

    @abc.abstractmethod
    def conversation(self) -> Conversation: ...

    def num_image_bytes(self) -> int:
        urls = (part.get("image_url") for part in image_parts(self.conversation().messages))
        texts = (url.get("url") if isinstance(url, dict) else url for url in urls)
        # Some writers of JSON escape each slash.
        return sum(len(text) + text.count("/") for text in texts if isinstance(text, str))

    def chat(self, config: ProtocolConfig) -> Chat:
        own = self.conversation()
        variables = {**config.chat_template_kwargs}
        if own.reasoning_effort:
            variables["reasoning_effort"] = own.reasoning_effort
            variables["enable_thinking"] = own.reasoning_effort != "none"
        variables |= self.chat_template_kwargs or {}
        given = {**own.variables, "documents": self.documents}
        variables |= {name: value for name, value in given.items() if value is not None}
        is_excluded = own.tool_choice.mode == "none" and config.exclude_tools_when_tool_choice_none
        if own.functions and not is_excluded:
            variables["tools"] = [function.for_template() for function in own.functions]
        return Chat(own.messages, self._template(config), variables, _reply_options(own, config))

    def _template(self, config: ProtocolConfig) -> str | None:
        if self.chat_template is None:
            return config.chat_template
        if not config.trust_request_chat_template:
            message = (
                "the field 'chat_template' is not supported without --trust-request-chat-template"
            )
            raise ApiError(400, message, "chat_template")
        if not is_jinja(self.chat_template):  # or it would be read as a path
            raise ApiError(400, "chat_template holds no Jinja", "chat_template")
        return self.chat_template


def tool_call(call_id: str, name: str, arguments: object) -> Json:
    """An entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _Part(Protocol):
    """A protocol's text or image."""

    def part(self) -> Json: ...


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def content_of(content: str | Iterable[_Part]) -> str | list[Json]:
    """A message's content, as chat completions have it."""
    if isinstance(content, str):
        return content
    return [each.part() for each in content] or ""


def as_turns(messages: Iterable[Json]) -> list[Json]:
    """Join each speaker's consecutive messages, as many templates need.

    Many also drop or refuse a system message that is not the first, so that becomes the user's.
    """
    pieces: list[Json] = []
    is_leading = True
    for message in messages:
        is_system = message["role"] in ("system", "developer")
        is_leading &= is_system
        own_role = ("system" if is_leading else "user") if is_system else message["role"]
        pieces.append(message | {"role": own_role})
    turns: list[Json] = []
    for role, group in itertools.groupby(pieces, key=lambda piece: piece["role"]):
        run = list(group)
        turns += run if role == "tool" else [_joined(role, run)]
    return turns


def _joined(role: object, run: Sequence[Json]) -> Json:
    parts: list[Json] = []
    calls: list[Json] = []
    for piece in run:
        content = cast(str | list[Json], piece.get("content") or [])
        parts += [text_part(content)] if isinstance(content, str) else content
        calls += cast(list[Json], piece.get("tool_calls", []))
    thoughts = filter(None, (piece.get("reasoning_content") for piece in run))
    optional = {"reasoning_content": "\n".join(map(str, thoughts)), "tool_calls": calls}
    is_text = all(part["type"] == "text" for part in parts)
    joined = "\n".join(str(part["text"]) for part in parts) if is_text else parts
    return {"role": role, "content": joined, **{k: v for k, v in optional.items() if v}}


def _reply_options(own: Conversation, config: ProtocolConfig) -> ReplyOptions:
    by_name = {function.name: function for function in own.functions}
    if len(by_name) < len(own.functions):
        raise ApiError(400, "two tools have the same name", "tools")
    mode, names, is_parallel = own.tool_choice
    if unknown := [name for name in names or () if name not in by_name]:
        message = f"tool_choice names {quote(unknown[0])}, which is not in tools"
        raise ApiError(400, message, "tool_choice")
    callable_names = () if mode == "none" else dict.fromkeys(by_name if names is None else names)
    if mode == "required" and not callable_names:
        raise ApiError(400, "tool_choice forces a call, but there are no tools", "tool_choice")
    return ReplyOptions(
        tools=[by_name[name].for_reply() for name in callable_names],
        is_call_forced=mode == "required",
        allows_parallel_calls=is_parallel,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser or (AUTO if own.knows_reasoning else None),
        thinking_token_budget=own.thinking_token_budget,
        has_other_tools=0 < len(callable_names) < len(by_name),
    )
