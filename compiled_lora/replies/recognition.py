"""Finds how a chat's reply will be written: by its template, its tokenizer and the flags."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Final, Literal, NamedTuple, TypeVar

from ..api.parser_names import AUTO
from ..api.request import Chat, ReplyOptions
from ..errors import RequestError, quote
from ..utils.regex_size import unrolled_length
from .formats import (
    PLAIN_JSON,
    REASONING_FORMATS,
    TOOL_FORMATS,
    Field,
    ReasoningFormat,
    ToolFormat,
)

if TYPE_CHECKING:
    from ..model.hf.tokenizer import Tokenizer

MAX_RESPONSE_TEMPLATE: Final = 2**16
"""Characters in a tokenizer's `response_template`, with its patterns' repeats written out."""

_Format = TypeVar("_Format", bound=ReasoningFormat | ToolFormat)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]")


class ReplyFormat(NamedTuple):
    """All that is needed to constrain and to parse the reply to one prompt."""

    options: ReplyOptions
    reasoning: ReasoningFormat | None
    reasoning_state: Literal["ahead", "open", "over"]
    """Where the prompt leaves off."""
    tools: ToolFormat | None
    framing: Sequence[str]
    marker_ids: frozenset[int]
    """The tokens that the parser must see, even if they are special."""
    ending_ids: frozenset[int]
    closing_ids: tuple[int, ...]
    """The tokens that close its reasoning."""


class Formats:
    """The formats that go with one chat template."""

    def __init__(self, template: str, tokenizer: "Tokenizer", *, is_adapters_own: bool) -> None:
        """The flags name the base model's formats, so an adapter's own template overrules them."""
        self._template = template.replace('\\"', '"')
        self._tokenizer = tokenizer
        self._is_adapters_own = is_adapters_own

    def of_calls(self, parser_name: str | None) -> ToolFormat | None:
        """The built-in format, if there is one."""
        return self._built_in(TOOL_FORMATS, parser_name)

    def of_reply(self, chat: Chat, options: ReplyOptions, prompt: str) -> ReplyFormat | None:
        """None if the reply is plain content."""
        saved = _saved_fields(self._tokenizer)
        reasoning = self._reasoning(options, saved)
        tools = self._tools(options, saved) if options.tools else None
        if not (reasoning or tools):
            return None
        parts = [part for part in (reasoning, tools) if part]
        framing = list(reasoning.framing if reasoning else ())
        if any(not part.parser_names for part in parts):
            framing += _delimiters(saved.get("content", {}))
        return ReplyFormat(
            options,
            reasoning,
            _reasoning_state(reasoning, chat, prompt),
            tools,
            framing,
            marker_ids=self._marker_ids([parts, framing]),
            ending_ids=self._marker_ids(tools.endings if tools else ()),
            closing_ids=self._encode(reasoning.closing if reasoning else ""),
        )

    def _built_in(self, formats: Sequence[_Format], parser_name: str | None) -> _Format | None:
        found = [each for each in formats if all(sign in self._template for sign in each.signs)]
        if parser_name in (None, AUTO) or (found and self._is_adapters_own):
            return next(iter(found), None)
        return next(each for each in (*found, *formats) if parser_name in each.parser_names)

    def _prefers_saved(self, field: Field | None, opening: str | None, name: str | None) -> bool:
        """Whether a field of the tokenizer's says something else than our format for it."""
        if field is None or (name not in (None, AUTO) and not self._is_adapters_own):
            return False
        return opening is None or not _markers_in(opening) & _markers_in(field)

    def _reasoning(
        self, options: ReplyOptions, saved: Mapping[str, Field]
    ) -> ReasoningFormat | None:
        found = self._built_in(REASONING_FORMATS, options.reasoning_parser)
        field = next((saved[name] for name in _REASONING_FIELDS if name in saved), None)
        if field and self._prefers_saved(field, found and found.opening, options.reasoning_parser):
            match field:
                case {"open": str(opening), "close": str(closing)}:
                    found = ReasoningFormat((), (), field, opening, closing)
                case _:
                    found = ReasoningFormat((), (), field, opening="", closing="")
        is_left_in = found and options.reasoning_parser is None and self._has_visible_tags(found)
        return None if is_left_in else found

    def _has_visible_tags(self, reasoning: ReasoningFormat) -> bool:
        """Whether a client could tell the reasoning by its tags, were it left in the content."""
        ids = self._marker_ids(reasoning.field)
        return not ids or bool(self._tokenizer.decode([*ids], skip_special_tokens=True))

    def _tools(self, options: ReplyOptions, saved: Mapping[str, Field]) -> ToolFormat:
        found = self.of_calls(options.tool_call_parser)
        opening = "".join(found.syntax.openings) if found and found.syntax else None
        field = saved.get("tool_calls")
        if field and self._prefers_saved(field, opening, options.tool_call_parser):
            found = ToolFormat((), (), field, syntax=None)
        if options.is_call_forced and not (found and found.syntax):
            return PLAIN_JSON
        if found is None:
            raise RequestError(
                "the chat template does not show how this model calls tools: force a call with "
                "tool_choice, or start the server with --tool-call-parser or --chat-template",
                "tools",
            )
        if options.holds_calls and found.syntax is None:
            needed = "a built-in --tool-call-parser, unless the call is forced"
            raise RequestError(f"a strict tool or allowed_tools needs {needed}", "tools")
        return found

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _marker_ids(self, value: object) -> frozenset[int]:
        found = map(self._tokenizer.backend_tokenizer.token_to_id, _markers_in(value))
        return frozenset(token_id for token_id in found if token_id is not None)


def _reasoning_state(
    reasoning: ReasoningFormat | None, chat: Chat, prompt: str
) -> Literal["ahead", "open", "over"]:
    if reasoning is None or not reasoning.opening:
        return "ahead"
    opening = reasoning.opening.strip()
    if chat.continues_final_message:
        own_length = len(str(chat.messages[-1].get("content"))) + len(reasoning.opening) + 2
        begun = prompt[-own_length:]
        return "open" if begun.rfind(opening) > begun.rfind(reasoning.closing) else "over"
    end = prompt.rstrip()
    if end.endswith(opening):
        return "open"
    # Where content has an opening of its own, every prompt ends as reasoning does.
    return "over" if end.endswith(reasoning.closing) and not reasoning.answer_opening else "ahead"


def _saved_fields(tokenizer: "Tokenizer") -> Mapping[str, Field]:
    """The fields of the response template that was saved with a tokenizer, if one was."""
    match template := getattr(tokenizer, "response_template", None):
        case None:
            return {}
        case {"fields": dict(fields)} if all(isinstance(each, dict) for each in fields.values()):
            if sum(map(unrolled_length, _strings_in(fields))) > MAX_RESPONSE_TEMPLATE:
                problem = f"exceeds {MAX_RESPONSE_TEMPLATE:,} characters, with repeats written out"
                raise RequestError(f"the tokenizer's response_template {problem}", "model")
            return fields
    raise RequestError(f"the tokenizer's response_template is invalid: {quote(template)}", "model")


def _delimiters(field: Field) -> list[str]:
    return [pattern for side in ("open", "close") if (pattern := delimiter_pattern(field, side))]


def delimiter_pattern(field: Field, side: str) -> str:
    """The pattern of a field's `open` or `close`, however it is given. Empty if there is none."""
    literals = sorted(_strings_in(field.get(side)), key=len, reverse=True)
    return "|".join([*map(re.escape, literals), *_strings_in(field.get(f"{side}_pattern"))])


def _markers_in(value: object) -> set[str]:
    texts = [text.replace("\\", "") for text in _strings_in(value)]
    return {marker for text in texts for marker in _MARKER.findall(text)}


def _strings_in(value: object) -> Iterator[str]:
    """Every string in nested data, but for keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Iterable):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)
