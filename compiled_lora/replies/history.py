"""Gives a conversation's earlier reasoning and tool calls the shape that its template expects."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..errors import RequestError, quote
from ..utils.strict_json import parse_json
from .formats import NAME, PLAIN_JSON, CallSyntax, ToolFormat

_Message: TypeAlias = Mapping[str, object]


class _Call(NamedTuple):
    """An entry of `tool_calls`."""

    id: object
    name: str
    arguments: Mapping[str, object]


def adapt_history(
    messages: Sequence[_Message], template: str, tools: ToolFormat | None
) -> list[_Message]:
    """From messages as OpenAI's clients send them back, or as transformers takes them."""
    tools = tools or PLAIN_JSON
    adapted = [_adapted(message, template, tools) for message in messages]
    has_one_call_a_reply = tools.syntax and tools.syntax.separator is None
    return list(_one_call_a_message(adapted)) if has_one_call_a_reply else adapted


def _adapted(message: _Message, template: str, tools: ToolFormat) -> _Message:
    adapted = dict(message)
    if "tool_call_id" in message:
        adapted["tool_call_id"] = _fitting_id(message["tool_call_id"], tools)
    if given := message.get("tool_calls"):
        adapted["content"] = message.get("content") or ""
        if not isinstance(given, list | tuple):
            raise RequestError(f"tool_calls must be a list, not {quote(given)}", "messages")
        if "tool_calls" in template:
            adapted["tool_calls"] = [_for_template(call, tools) for call in given]
        elif tools.syntax:  # the template would drop them
            text = _written(list(map(_call_of, given)), tools.syntax)
            adapted["content"] = _joined(adapted["content"], text)
            del adapted["tool_calls"]
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        adapted |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if "message.thinking" in template:  # gpt-oss, which takes a call's content as reasoning
            adapted.setdefault("thinking", reasoning)
            if given and adapted["content"]:  # and refuses to have both
                adapted["content"] = _joined(f"{reasoning}\n\n", adapted["content"])
                del adapted["reasoning_content"], adapted["reasoning"], adapted["thinking"]
    return adapted


def _joined(*contents: object) -> object:
    """Texts or lists of parts, one after another."""
    if not any(isinstance(each, list | tuple) for each in contents):
        return "".join(map(str, contents))
    return [
        part
        for each in contents
        for part in (each if isinstance(each, list | tuple) else [{"type": "text", "text": each}])
    ]


def _call_of(given: object) -> _Call:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(given, Mapping) and isinstance(function, Mapping) and "name" in function):
        raise RequestError(f"a tool call needs a function's name: {quote(given)}", "messages")
    arguments = function.get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        problem = f"the arguments of the call to {quote(function['name'])} are not JSON: {error}"
        raise RequestError(problem, "messages") from None
    if not isinstance(arguments, Mapping):
        problem = f"a tool call's arguments must be an object, not {quote(arguments)}"
        raise RequestError(problem, "messages")
    return _Call(given.get("id"), str(function["name"]), arguments)


def _for_template(given: object, tools: ToolFormat) -> object:
    if not (isinstance(given, Mapping) and isinstance(given.get("function"), Mapping)):
        return given  # in a shape of the template's own
    call = _call_of(given)
    fitting = {"id": _fitting_id(call.id, tools)} if call.id else {}
    return {**given, **fitting, "function": {**given["function"], "arguments": call.arguments}}


def _fitting_id(given: object, tools: ToolFormat) -> object:
    if tools.id_length is None or (str(given).isalnum() and len(str(given)) == tools.id_length):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[: tools.id_length]


def _written(calls: Sequence[_Call], syntax: CallSyntax) -> str:
    """Calls as the model would write them, with their arguments in JSON."""
    each = (
        syntax.head.replace(NAME, call.name)
        + json.dumps(call.arguments, ensure_ascii=False, default=str)
        + syntax.tail
        for call in calls
    )
    text = (syntax.separator or "\n").join(each)
    return syntax.openings[0] + (f"[{text}]" if syntax.is_list else text)


def _one_call_a_message(messages: Sequence[_Message]) -> Iterator[_Message]:
    """Make parallel calls take turns, each followed by its result."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls")
        if not isinstance(calls, list) or len(calls) < 2:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        place_of = {str(_call_of(call).id): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: place_of.get(str(result.get("tool_call_id")), len(calls)))
        for place, call in enumerate(calls):
            own = {"role": message["role"], "content": ""} if place else message
            yield {**own, "tool_calls": [call]}
            yield from results[place : place + 1]
        yield from results[len(calls) :]
