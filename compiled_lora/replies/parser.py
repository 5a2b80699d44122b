"""Splits a reply into reasoning, content and tool calls as it streams in.

transformers' parser runs twice: once to find the regions, and once more on each call's. So a call
that is malformed or cut short spoils nothing, and is handed on as content.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from ..api.structured_outputs import JsonSchema
from ..errors import RequestError, shorten
from ..model.hf.response_parser import RegionEvent, RegionParser, TimeBudget
from .formats import GEMMA_KEY, GEMMA_QUOTE, Field, ToolFormat
from .parts import Content, Part, Reasoning, ToolCall
from .recognition import ReplyFormat, delimiter_pattern
from .schemas import properties_of, types_of

_ARGUMENTS = {"arguments", "parameters"}
_BESIDE_THE_NAME = {*_ARGUMENTS, "id", "type"}
_GEMMA_STRING_OR_KEY = re.compile(
    rf'({re.escape(GEMMA_QUOTE)}).*?(?:\1|\Z)|"(?:\\.|[^"\\])*"?|(?<=[{{,])(?P<key>{GEMMA_KEY}):',
    re.DOTALL,
)


class ReplyParser:
    """Parses one answer. The parts are the same however its text is cut up.

    Raises RequestError if a tokenizer's own response template is invalid or too slow.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self.num_calls = 0
        self._reply = reply
        self._schemas = {tool.name: tool.parameters for tool in reply.options.tools}
        self._budget = TimeBudget()
        self._held_space = ""
        """The whitespace that the text ends with, which is dropped if a marker follows."""
        self._is_after_marker = False
        with _blaming_the_template():
            self._regions = RegionParser(_region_fields(reply), self._budget)
        if reply.reasoning and reply.reasoning_state == "open":
            self.feed(reply.reasoning.opening)

    def feed(self, text: str) -> list[Part]:
        with _blaming_the_template():
            return list(self._parts(self._regions.feed(text), is_last=False))

    def finish(self) -> list[Part]:
        with _blaming_the_template():
            parts = list(self._parts(self._regions.finish(), is_last=True))
        is_kept = self._held_space and not self._is_after_marker
        return [*parts, Content(self._held_space)] if is_kept else parts

    def _parts(self, events: Iterable[RegionEvent], *, is_last: bool) -> Iterator[Part]:
        for event in events:
            match event.field, event.type:
                case "content", "region_chunk":
                    yield from map(Content, self._trimmed(event.text))
                case "reasoning", "region_chunk":
                    yield from map(Reasoning, self._trimmed(event.text))
                case "reasoning", _:
                    self._pass_marker()
                case "call", "region_close":
                    assert isinstance(event.value, Mapping)
                    yield from self._calls_or_content(**event.value, is_last=is_last)

    def _trimmed(self, text: str) -> Iterator[str]:
        """The text that is sure to be shown: the newlines round a marker are not."""
        if self._is_after_marker and not self._held_space:
            text = text.lstrip("\n")
        if shown := text.rstrip():
            yield self._held_space + shown
            self._held_space = ""
            self._is_after_marker = False
        self._held_space += text[len(shown) :]

    def _pass_marker(self) -> None:
        self._held_space = ""
        self._is_after_marker = True

    def _calls_or_content(self, opening: str, body: str, *, is_last: bool) -> Iterator[Part]:
        tools = self._reply.tools
        assert tools is not None
        text = written = opening + body
        is_closed = not is_last
        if tools.end:
            text = re.sub(delimiter_pattern(tools.field, "close"), "", written)
            is_closed = text != written
        elif is_closed and isinstance(closing := tools.field.get("close"), str):
            written += closing
        if not (calls := self._read_calls(tools, text, is_closed=is_closed)):
            yield from map(Content, self._trimmed(written))
            return
        self._pass_marker()
        for call in calls:
            if self._reply.options.allows_parallel_calls or not self.num_calls:
                self.num_calls += 1
                yield call

    def _read_calls(self, tools: ToolFormat, text: str, *, is_closed: bool) -> list[ToolCall]:
        """None, unless the region is well-formed."""
        field = {k: v for k, v in tools.field.items() if k not in ("close", "close_pattern")}
        if calls := self._parse(field | {"content": "json", "content_args": {}}, text):
            return calls
        if tools.syntax and tools.syntax.arguments == "gemma":
            text = _GEMMA_STRING_OR_KEY.sub(_with_key_quoted, text)
        if field.get("content") == "json":
            return self._parse(field, text)
        if not (is_closed or field == tools.field):  # only JSON shows that it is whole
            return []
        # Only the arguments that are there get their types looked up, since tools may be many.
        names: dict[str, set[str]] = {}
        for call in self._parse(field, text):
            names.setdefault(call.name, set()).update(json.loads(call.arguments))
        typed = [_typed(tool, self._schemas.get(tool, {}), own) for tool, own in names.items()]
        return self._parse(field, text, typed)

    def _parse(self, field: Field, text: str, typed: Sequence[Field] = ()) -> list[ToolCall]:
        """Arguments that are bare text are cast by the schemas of the tools in `typed`."""
        try:
            parser = RegionParser({"call": field}, self._budget, typed)
            events = [*parser.feed(text), *parser.finish()]
            values = (event.value for event in events if event.value)
            return [call for value in values for call in _calls_in(value, self._schemas)]
        except (ValueError, KeyError, RecursionError):
            return []


@contextlib.contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise RequestError("the response template takes too long on this reply", "model") from None
    except (ValueError, TypeError, AttributeError) as error:
        message = f"the tokenizer's response_template is invalid: {shorten(str(error))}"
        raise RequestError(message, "model") from error


def _region_fields(reply: ReplyFormat) -> dict[str, Field]:
    """A template with the reply's delimiters, which leaves what is between them as it is."""

    def delimiters(field: Field) -> dict[str, object]:
        sides = ("open", "open_pattern", "close", "close_pattern")
        return {name: field[name] for name in sides if name in field}

    fields: dict[str, Field] = {"content": {}}
    if reply.framing:
        fields["content"] = {"close_pattern": "|".join(reply.framing), "transform": "{content}"}
    if reply.reasoning and (reply.reasoning_state != "over" or "open" in reply.reasoning.field):
        fields["reasoning"] = delimiters(reply.reasoning.field) | {"transform": "{content}"}
    if reply.tools:
        closing = {k: v for k, v in delimiters(reply.tools.field).items() if "close" in k}
        closing = {"close_pattern": reply.tools.end} if reply.tools.end else closing
        fields["call"] = closing | {
            "open_pattern": f"(?P<opening>{delimiter_pattern(reply.tools.field, 'open')})",
            "content_args": {"strip": False},
            "transform": {"opening": "{opening}", "body": "{content}"},
        }
    return fields


def _with_key_quoted(found: re.Match[str]) -> str:
    """The parser quotes only those that are words, and not `-n` or `file.path`."""
    return f"{json.dumps(found['key'])}:" if found["key"] else found[0]


def _typed(tool_name: str, schema: JsonSchema, names: set[str]) -> Field:
    """A tool with these parameters' types spelt out, since the parser follows no `$ref`."""
    properties = {
        name: {"type": sorted(types_of(each, schema), key=_order_of_casts)}
        for name, each in properties_of(schema).items()
        if name in names
    }
    return {"name": tool_name, "parameters": {"properties": properties}}


def _order_of_casts(type_name: str) -> tuple[bool, str]:
    return type_name == "boolean", type_name  # or "1" would be true where it may be a number


def _calls_in(value: object, tool_names: Container[str]) -> Iterator[ToolCall]:
    """Raises ValueError for anything but calls."""
    match value:
        case [_, *_]:
            for item in value:
                yield from _calls_in(item, tool_names)
        case {"function": dict(function)}:
            yield from _calls_in(function, tool_names)
        case {"name": str(name), **others} if others.keys() <= _BESIDE_THE_NAME:
            if name not in tool_names and not others.keys() & _ARGUMENTS:
                raise ValueError("it only has a name")
            arguments = others.get("arguments", others.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError("its arguments are not an object")
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + text).encode()  # an escape can spell a lone surrogate
            yield ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, text)
        case _:
            raise ValueError("it is not a call")
