"""Under a grammar, any reply that can be drawn parses, and its arguments fit their schema."""

import contextlib
import json
import time
from typing import Literal

import jsonschema
import pydantic
import pytest

from compiled_lora import RequestError
from compiled_lora.replies.grammar import reply_grammar
from compiled_lora.sampling.token_rules import ThinkingBudget
from tests.replies.families import FAMILIES, function
from tests.replies.test_parsing import (
    CALLS,
    GRANITE,
    ONE_CALL_A_REPLY,
    PROPERTIES,
    TOOLS,
    as_written,
)
from tests.tiny_tokenizers import TEMPLATE

ONE_OF_EACH = ["qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss"]
ONE_OF_EACH += ["mistral_7b_v0_3", "mistral_medium_3_5"]
STRICT = [function("get-weather", True, **PROPERTIES), function("now")]
ANSWER = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ANSWER |= {"additionalProperties": False}
AS_JSON = {"type": "json_schema", "json_schema": {"schema": ANSWER}}


class Stop(pydantic.BaseModel):
    place: Literal["here", "here too"]
    after: "Stop | None" = None


class Trip(pydantic.BaseModel):
    stops: list[Stop]
    note: str | None = None
    Fast: bool = False
    seats: int = pydantic.Field(ge=1, le=4)


class Booking(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^[a-c]{2},b:$")
    either: int | Literal["1"]


def tool_with(schema):
    return {"type": "function", "function": {"name": "f", "parameters": schema}}


def tool_of(model):
    tool = function(model.__name__)
    tool["function"]["parameters"] = model.model_json_schema()
    return tool


@pytest.mark.parametrize("has_markers", [True, False], ids=["tokens", "spelt out"])
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_forced_call_fits_its_schema(prepare, family, has_markers):
    tools = [tool_of(Trip), tool_of(Booking), function("now")]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    request = prepare(family, tools=tools, tool_choice="required", has_markers=has_markers)
    called = set()
    for seed in range(12):
        _, content, calls = request.parse(request.random_reply(seed))
        assert (content, bool(calls)) == ("", True)
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name] | {"additionalProperties": False})
            called.add(name)
    assert len(called) > 1


@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if not f.startswith(("mistral_7", "mistral_n", "gpt"))]
)
@pytest.mark.parametrize("fields", [{"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}])
def test_a_model_may_write_a_call_as_it_was_trained_to(prepare, family, fields):
    is_single = family.startswith(ONE_CALL_A_REPLY) or "tool_choice" not in fields
    text = as_written(prepare, family, CALLS[:1] if is_single else CALLS)
    request = prepare(family, **fields)
    assert request.allows(text)
    assert not request.allows(text.replace("3", "x"))


@pytest.mark.parametrize(
    ("family", "reasoning", "opening"),
    [
        ("qwen3", "<think>a {</think>\n\n", ""),
        ("qwen3_5_think", "a {</think>\n\n", ""),
        ("gemma4", "<|channel>thought\na {<channel|>", ""),
        ("mistral_medium_3_5", "[THINK]a {[/THINK]", ""),
        ("llama3_1", "", ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>a {<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
        ),
    ],
)
@pytest.mark.parametrize("tools", [None, STRICT])
@pytest.mark.parametrize("has_markers", [True, False], ids=["tokens", "spelt out"])
def test_a_grammar_starts_after_the_reasoning(
    prepare, family, reasoning, opening, tools, has_markers
):
    flags = {"reasoning_parser": "auto"}
    request = prepare(family, flags, has_markers=has_markers, response_format=AS_JSON, tools=tools)
    assert request.allows(f'{reasoning}{opening}{{"ok": true}}')
    assert not request.allows(f'{reasoning}{opening}{{"ok": 1}}')
    if tools and family != "gptoss":
        assert request.allows(as_written(prepare, family, CALLS[:1]))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_strict_tool_leaves_the_model_free_not_to_call_it(prepare, family):
    opening = {"gptoss": "<|channel|>final<|message|>", "qwen3_5_think": "</think>"}.get(family, "")
    assert prepare(family, tools=STRICT).allows(opening + '{"a": [<b>]}\nNo call.')


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4", "llama3_1"])
@pytest.mark.parametrize("has_markers", [True, False], ids=["tokens", "spelt out"])
def test_a_tool_that_is_not_held_keeps_its_familys_syntax(prepare, family, has_markers):
    calls = [("now", {"-n": [1.5, "a, b", {"c": None}], "d": "e"})]
    request = prepare(family, tools=STRICT, has_markers=has_markers)
    assert request.allows(as_written(prepare, family, calls).replace("None", "null"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4", "llama3_1"])
def test_only_allowed_tools_can_be_called(prepare, family):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    request = prepare(family, tools=TOOLS, tool_choice=choice)
    allowed = [request.allows(as_written(prepare, family, [call])) for call in CALLS]
    assert (allowed, request.allows("No call.")) == ([False, True], True)


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("llama3_1", '{"type": "function", "name": "f", "parameters": {"n": VALUE}}'),
        (GRANITE, '<tool_call> [{"name": "f", "arguments": {"n": VALUE}}]'),
        ("qwen2_5", '<tool_call>\n{"name": "f", "arguments": {"n": VALUE}}\n</tool_call>\n'),
    ],
)
def test_a_strict_tool_is_held_however_its_call_is_spelt(prepare, family, call):
    request = prepare(family, tools=[function("f", True, n={"type": "integer"})])
    assert request.parse(call.replace("VALUE", "1")) == ("", "", [("f", {"n": 1})])
    assert request.allows(call.replace("VALUE", "1"))
    assert not request.allows(call.replace("VALUE", "true"))
    assert not request.allows("So; " + call.replace("VALUE", "true"))


POINT = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    "properties",
    [
        {"a": POINT, "b": {"$ref": "#/properties/a"}},  # as zod writes a repeat
        {"a": {"type": ["string", "null"], "enum": ["b"]}, "-n": {"const": 1}},
        {"a": {"type": ["string", "null"], "enum": ["b", None]}},
        {"a": {"type": "string", "anyOf": [{"const": "b"}, {"type": "null"}]}},
    ],
)
def test_an_unusual_schema_is_held(prepare, family, properties):
    tool = function("f", **properties)
    request = prepare(family, tools=[tool], tool_choice="required", parallel_tool_calls=False)
    for seed in range(6):
        *_, [(_, arguments)] = request.parse(request.random_reply(seed))
        jsonschema.validate(arguments, tool["function"]["parameters"])


def test_parameters_that_list_no_properties_take_any_but_must_be_an_object(prepare):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert prepare("qwen3", tools=[tool_with({"type": "object"})], tool_choice="required").allows(
        call
    )
    with pytest.raises(RequestError, match="'f' are not an object"):
        prepare("qwen3", tools=[tool_with({"type": "array"})], tool_choice="required").grammar()


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
LONG = {"d0": {"type": "integer", "description": "a" * 15_000}}


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("definitions", "num_properties", "num_tools"),
    [(DOUBLING | {"d40": {"const": 1}}, 1, 1), (LONG, 15_000, 1), (LONG, 400, 40)],
)
@pytest.mark.usefixtures("frozen_heap")
def test_references_cannot_make_a_grammar_costly(
    prepare, family, definitions, num_properties, num_tools
):
    properties = {f"p{index}": {"$ref": "#/$defs/d0"} for index in range(num_properties)}
    tools = [function(f"f{index}") for index in range(num_tools)]
    for tool in tools:
        tool["function"]["parameters"] = {"properties": properties, "$defs": definitions}
    parser = {"tool_call_parser": family}
    reply = prepare(TEMPLATE, parser, tools=tools, tool_choice="required").prompt.reply
    start = time.thread_time()
    with contextlib.suppress(RequestError):
        assert len(reply_grammar(reply, None, {})) < 2**21
    assert time.thread_time() - start < 2


def test_a_named_tool_is_called_once_even_by_a_model_without_tools(prepare):
    named = {"type": "function", "function": {"name": "Booking"}}
    request = prepare(TEMPLATE, tools=[tool_of(Booking), function("now")], tool_choice=named)
    for seed in range(5):
        _, content, [(name, arguments)] = request.parse(request.random_reply(seed))
        assert (content, name) == ("", "Booking")
        Booking.model_validate_json(json.dumps(arguments))


def test_reasoning_is_closed_when_its_budget_is_spent(prepare):
    request = prepare("qwen3", thinking_token_budget=3)
    assert request.allows("<think>abc</think>and so on")
    assert request.allows("<think>a</think>and so on")
    assert request.allows("No reasoning at all")
    assert not request.allows("<think>abcd</think>")
    spelt = prepare("qwen3_5_think", thinking_token_budget=2, has_markers=False)
    assert (spelt.allows("ab</think>cde"), spelt.allows("abc</think>")) == (True, False)


def test_a_budget_waits_for_a_grammar_to_finish_its_character(prepare):
    request = prepare("qwen3_5_think", thinking_token_budget=1, tools=STRICT)
    assert (request.allows("語</think>a"), request.allows("語a</think>")) == (True, False)


def test_a_budget_sees_a_tag_however_it_is_cut_into_tokens():
    pieces = [b"<t", b">\n", b".</", b"t>\n", b"</t>"]
    budget = ThinkingBudget(b"<t>", b"</t>", (4,), pieces.__getitem__, num_left=9, is_open=False)
    states = [(budget := budget.after(token_id)).is_open for token_id in range(4)]
    assert states == [False, True, True, False]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": 5}, "type"),
        ({"$ref": "#/properties/a"}, "tool's schema"),
    ],
)
def test_a_schema_that_cannot_be_held_is_refused(prepare, family, schema, cause):
    tools = [function("f", a=schema)]
    assert prepare(family, tools=tools).grammar() is None
    with pytest.raises(RequestError, match=cause) as caught:
        prepare(family, tools=tools, tool_choice="required").grammar()
    assert caught.value.param == "tools"
