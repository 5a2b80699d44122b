"""The grammar of a whole reply: free reasoning, and then constrained content or tool calls."""

import json
import re
from collections.abc import Mapping

from ..api.request import Tool
from .arguments import arguments_grammar
from .formats import NAME, CallSyntax
from .lark import TEXT, Lark, any_of
from .recognition import ReplyFormat

_CONTENT = "content"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')


def reply_grammar(reply: ReplyFormat, content: str | None, special_ids: Mapping[str, int]) -> str:
    """In llguidance's JSON, as is `content`: the grammar of the reply's content, if it has one."""
    lark = Lark(special_ids)
    start = f"{_reasoning(lark, reply)} {_body(lark, reply, is_content_free=content is None)}"
    grammars = [{"lark_grammar": lark.source(start)}]
    if content is not None:
        (own,) = json.loads(content)["grammars"]
        grammars.append(own | {"name": _CONTENT})
    return json.dumps({"grammars": grammars}, separators=(",", ":"))


def _reasoning(lark: Lark, reply: ReplyFormat) -> str:
    reasoning = reply.reasoning
    if not (reasoning and reasoning.closing) or reply.reasoning_state == "over":
        return ""
    rest = lark.text_until(reasoning.closing)
    if not reasoning.answer_opening:
        rest += r" /\n{1,2}/?"
    return (
        rest if reply.reasoning_state == "open" else f"({lark.literal(reasoning.opening)} {rest})?"
    )


def _body(lark: Lark, reply: ReplyFormat, *, is_content_free: bool) -> str:
    has_opening = reply.reasoning and reply.reasoning_state != "over"
    opening = reply.reasoning.answer_opening if reply.reasoning and has_opening else ""
    content = f"{lark.literal(opening)} {TEXT if is_content_free else f'@{_CONTENT}'}"
    if not (reply.tools and (syntax := reply.tools.syntax)):
        return content
    calls = _calls(
        lark, syntax, reply, is_beside_json=not (is_content_free or all(syntax.openings))
    )
    only_calls = f"{any_of(map(lark.literal, syntax.openings))} {calls}"
    if reply.options.is_call_forced:
        return only_calls
    if opening or not is_content_free:
        return any_of([content, only_calls])
    if all(syntax.openings):
        return any_of([content, f"{any_of(map(lark.text_until, syntax.openings))} {calls}"])
    # Nothing but its first key tells such a call from content.
    first_key = re.findall(r'"\w+"', syntax.head)[0]
    return any_of([lark.terminal(rf"{TEXT} & ~/\s*\{{\s*{first_key}(?s:.*)/"), only_calls])


def _calls(lark: Lark, syntax: CallSyntax, reply: ReplyFormat, *, is_beside_json: bool) -> str:
    """All that follows the opening."""

    def call_to(tool: Tool) -> str:
        is_held = reply.options.is_call_forced or tool.is_strict
        schema = tool.parameters if is_held else {"additionalProperties": True}
        arguments = arguments_grammar(lark, syntax.arguments, schema)
        head = syntax.head.replace(NAME, tool.name)
        # The lexer takes the longest match, so a whole head would shut out content's own "{".
        pieces = _JSON_LEXEME.findall(head) if is_beside_json else [head]
        return f"{' '.join(map(lark.literal, pieces))} {arguments} {lark.literal(syntax.tail)}"

    call = lark.rule(any_of(map(call_to, reply.options.tools)))
    more = ""
    if syntax.separator is not None and reply.options.allows_parallel_calls:
        more = f"({lark.literal(syntax.separator)} {call})*"
    return lark.rule(f"{call} {more} {lark.literal(syntax.closing)}")
