"""Under a grammar, any reply that can be drawn parses, and its arguments fit their schema."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from compiled_lora import RequestError
from tests.replies.families import FAMILIES, function
from tests.replies.test_parsing import CALLS, ONE_CALL_A_REPLY, PROPERTIES, TOOLS, as_written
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
