"""The grammar of a whole reply: free reasoning, and then constrained content or tool calls."""

import functools
import json
import re
from collections.abc import Mapping

from ..api.request import Tool
from ..errors import quote
from ..sampling.grammar_check import TOOL_SCHEMA
from .arguments import any_arguments, held_arguments
from .formats import NAME, CallSyntax
from .lark import TEXT, Lark, any_of
from .recognition import ReplyFormat
from .schemas import types_of

_CONTENT = "content"
_NEWLINES = r"/\n{1,2}/?"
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
        rest += f" {_NEWLINES}"
    return (
        rest if reply.reasoning_state == "open" else f"({lark.literal(reasoning.opening)} {rest})?"
    )


def _body(lark: Lark, reply: ReplyFormat, *, is_content_free: bool) -> str:
    has_opening = reply.reasoning and reply.reasoning_state != "over"
    opening = reply.reasoning.answer_opening if reply.reasoning and has_opening else ""
    content = f"{lark.literal(opening)} {TEXT if is_content_free else f'@{_CONTENT}'}"
    if not (reply.tools and (syntax := reply.tools.syntax)):
        return content
    calls = _calls(lark, syntax, reply, is_beside_json=bool(syntax.sign) and not is_content_free)
    only_calls = f"{any_of(map(lark.literal, syntax.openings))} {calls}"
    if reply.options.is_call_forced:
        return only_calls
    if opening or not is_content_free:
        return any_of([content, only_calls])
    if syntax.sign:
        return any_of([lark.terminal(f"{TEXT} & ~/(?s:.*;)?{syntax.sign}(?s:.*)/"), only_calls])
    return any_of([content, f"{any_of(map(lark.text_until, syntax.openings))} {calls}"])


def _calls(lark: Lark, syntax: CallSyntax, reply: ReplyFormat, *, is_beside_json: bool) -> str:
    """All that follows the opening."""
    unheld = functools.cache(lambda: lark.rule(any_arguments(lark, syntax.arguments)))

    def head_of(text: str) -> str:
        # The lexer takes the longest match, so a whole head would shut out content's own "{".
        return " ".join(map(lark.literal, _JSON_LEXEME.findall(text) if is_beside_json else [text]))

    def arguments_of(tool: Tool) -> str:
        if not (reply.options.is_call_forced or tool.is_strict):
            return unheld()
        if "object" not in types_of(tool.parameters, tool.parameters):
            raise TOOL_SCHEMA.refusal(f"the parameters of {quote(tool.name)} are not an object")
        return held_arguments(lark, syntax.arguments, tool.parameters)

    def call_to(tool: Tool) -> str:
        heads = (head.replace(NAME, tool.name) for head in (syntax.head, *syntax.other_heads))
        return f"{any_of(map(head_of, heads))} {arguments_of(tool)} {lark.literal(syntax.tail)}"

    calls = call = lark.rule(any_of(map(call_to, reply.options.tools)))
    if syntax.separator is not None and reply.options.allows_parallel_calls:
        # A model that ends its last call with a newline must not be made to write another.
        gap = _NEWLINES if syntax.separator.startswith("\n") else ""
        separator = lark.literal(syntax.separator.lstrip("\n"))
        calls = f"{call} {gap} ({separator} {call} {gap})*"
    return lark.rule(rf'/ ?\[/ {calls} "]"' if syntax.is_list else calls)
