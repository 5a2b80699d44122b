"""Whole tool round trips through a real server, with OpenAI's and Anthropic's own clients."""

import json

import anthropic
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import Response

from tests.replies.families import function
from tests.server.conftest import KEY, serving
from tests.server.scripted import ANSWER, SCRIPTS, THOUGHT

QUESTION = {"role": "user", "content": "How is Oslo?"}
WEATHER = function("weather", city={"type": "string"})
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
ANTHROPIC_WEATHER = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
CLOCK = function("clock", zone={"enum": ["UTC", "CET"]})

each_family = pytest.mark.parametrize("family", SCRIPTS)
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def thought_of(family):
    return THOUGHT if THOUGHT in str(SCRIPTS[family]) else None


@pytest.fixture
def claude(scripted):
    return anthropic.Anthropic(base_url=scripted.url, api_key=KEY, max_retries=0)


def chat(server, stream, **request):
    if not stream:
        return server.client.chat.completions.create(**request).choices[0]
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(server, stream, **request):
    if not stream:
        return server.client.responses.create(**request)
    with server.client.responses.stream(**request) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    done = [event.item for event in seen if event.type == "response.output_item.done"]
    assert [(i.id, i.status) for i in done] == [(i.id, i.status) for i in response.output]
    deltas = (event.delta for event in seen if event.type == "response.output_text.delta")
    assert "".join(deltas) == response.output_text
    return response


def message(claude, stream, **request):
    if not stream:
        return claude.messages.create(**{"max_tokens": 99} | request)
    with claude.messages.stream(**{"max_tokens": 99} | request) as events:
        return events.get_final_message()


@each_family
@either_way
def test_a_round_trip_by_chat_completions(scripted, family, stream):
    request = {"model": family, "tools": [WEATHER, CLOCK]}
    first = chat(scripted, stream, messages=[QUESTION], **request)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert getattr(first.message, "reasoning_content", None) == thought_of(family)

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    second = chat(scripted, stream, messages=[QUESTION, first.message, result], **request)
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)
    assert not second.message.tool_calls


@each_family
@either_way
def test_a_round_trip_by_responses(scripted, family, stream):
    request = {
        "model": family,
        "tools": [FLAT_WEATHER],
        "instructions": "Be brief.",
        "store": False,
    }
    first = respond(scripted, stream, input=QUESTION["content"], **request)
    *reasoning, call = first.output
    assert [item.content[0].text for item in reasoning] == [THOUGHT] * bool(thought_of(family))
    assert bool(first.usage.output_tokens_details.reasoning_tokens) == bool(reasoning)
    assert (first.status, call.name, call.arguments) == ("completed", "weather", '{"city": "Oslo"}')

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    second = respond(scripted, stream, input=[QUESTION, *first.output, result], **request)
    assert (second.status, second.output_text) == ("completed", ANSWER)


@each_family
@either_way
def test_a_round_trip_by_anthropics_messages(claude, family, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": family, "tools": [ANTHROPIC_WEATHER], "system": system}
    first = message(claude, stream, messages=[QUESTION], **request)
    *thinking, call = first.content
    assert [block.thinking for block in thinking] == [THOUGHT] * bool(thought_of(family))
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    history = [QUESTION, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    second = message(claude, stream, messages=history, **request)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)
    counted = claude.messages.count_tokens(messages=history, **request).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


@pytest.mark.parametrize("family", ["base", "qwen2_5", "gemma4", "mistral_nemo"])
def test_a_forced_call_overrules_the_model(scripted, claude, family):
    request = {"model": family, "messages": [{"role": "user", "content": "Hello."}]}
    if family == "gemma4":  # which, with no script to follow, might think for ever
        request["extra_body"] = {"bad_words": ["<|channel>"]}
    named = {"type": "function", "function": {"name": "clock"}}
    for choice in ("required", named):
        tools = [CLOCK] if choice == "required" else [WEATHER, CLOCK]
        forced = chat(scripted, False, tools=tools, tool_choice=choice, **request)
        assert forced.message.tool_calls[0].function.name == "clock"
        assert json.loads(forced.message.tool_calls[0].function.arguments)["zone"] in ("UTC", "CET")
    tool = {"name": "clock", "input_schema": CLOCK["function"]["parameters"]}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (call,) = message(claude, True, tools=[tool], tool_choice=choice, **request).content
    assert call.input["zone"] in ("UTC", "CET")


@either_way
def test_a_call_that_is_cut_short_is_no_error(scripted, claude, stream):
    request = {"model": "qwen3_5_think", "messages": [QUESTION], "max_tokens": 4}
    cut = chat(scripted, stream, tools=[WEATHER], **request)
    assert (cut.finish_reason, cut.message.content) == ("length", "<tool_call>")
    assert not cut.message.tool_calls
    assert message(claude, stream, tools=[ANTHROPIC_WEATHER], **request).stop_reason == "max_tokens"
    response = respond(scripted, stream, model="qwen3", input=[QUESTION], max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.output_tokens_details.reasoning_tokens == 2


def test_every_answer_of_a_request_is_parsed_by_itself(scripted):
    request = {"model": "qwen3", "messages": [QUESTION], "tools": [WEATHER], "n": 3}
    choices = scripted.client.chat.completions.create(**request).choices
    assert len({choice.message.tool_calls[0].id for choice in choices}) == 3


class Verdict(pydantic.BaseModel):
    is_sunny: bool


def test_structured_output_follows_the_reasoning(scripted, claude):
    request = {"model": "qwen3", "messages": [QUESTION]}
    reply = (
        scripted.client.chat.completions.parse(
            **request, response_format=Verdict, reasoning_effort="low"
        )
        .choices[0]
        .message
    )
    assert (reply.reasoning, type(reply.parsed)) == (THOUGHT, Verdict)
    response = scripted.client.responses.parse(model="qwen3", input=[QUESTION], text_format=Verdict)
    assert (response.output[0].content[0].text, type(response.output_parsed)) == (THOUGHT, Verdict)
    assert (
        type(claude.messages.parse(**request, max_tokens=99, output_format=Verdict).parsed_output)
        is Verdict
    )


def test_reasoning_can_be_left_in_hidden_or_cut(scripted, claude):
    def reply(**fields):
        body = scripted.post(
            "chat/completions", model="qwen3", messages=[QUESTION], **fields
        ).json()
        return body["choices"][0]["message"]

    assert reply()["content"].startswith(f"<think>{THOUGHT}</think>")
    hidden = reply(include_reasoning=False)
    assert ("reasoning" in hidden, hidden["content"][:11]) == (False, "<tool_call>")
    thinking = {"type": "enabled", "budget_tokens": 0}
    cut = message(claude, False, model="qwen3", messages=[QUESTION], thinking=thinking)
    assert [block.type for block in cut.content] == ["text"]


def test_anthropics_stops_prefill_and_errors(scripted, claude):
    prefilled = [QUESTION, {"role": "assistant", "content": "<tool_call>"}]
    stopped = message(claude, True, model="qwen2_5", messages=prefilled, stop_sequences=["weather"])
    assert (stopped.content[0].text, stopped.stop_reason) == ('\n{"name": "', "stop_sequence")
    assert stopped.stop_sequence == "weather"
    with pytest.raises(anthropic.NotFoundError) as caught:
        message(claude, False, model="nobody", messages=[QUESTION])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )
    with pytest.raises(anthropic.AuthenticationError):
        message(claude.with_options(api_key="other"), False, model="base", messages=[QUESTION])


def test_what_other_clients_add_to_a_body_is_passed_over(scripted):
    litellm = {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "images": []}
    said = {"role": "assistant", "content": "Fine."}
    redacted = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "a"}]}
    bodies = {
        "chat/completions": {"messages": [QUESTION, said | litellm, QUESTION]},
        "messages": {"messages": [QUESTION, redacted, said, QUESTION], "max_tokens": 1},
        "responses": {
            "input": "Hi",
            "client_metadata": {"x-codex-installation-id": "a"},
            "stream_options": {"include_obfuscation": False},
        },
    }
    assert [scripted.post(route, **body).status_code for route, body in bodies.items()] == [200] * 3


def test_a_response_has_all_that_its_client_requires_and_only_json(scripted):
    body = json.dumps({"input": "Hi", "tools": [FLAT_WEATHER], "model": "qwen3"})
    headers = {"Content-Type": "application/json"}
    body = body.replace('"required"', '"default": 1e999, "required"')
    Response.model_validate_json(
        scripted.http.post("/v1/responses", content=body, headers=headers).text
    )


def test_only_the_last_item_of_a_response_is_incomplete(scripted):
    request = {"model": "qwen3_5_think", "input": [QUESTION], "max_output_tokens": 4}
    response = respond(scripted, True, tools=[FLAT_WEATHER], **request)
    assert [item.status for item in response.output] == ["completed", "incomplete"]


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat/completions", {"tools": [WEATHER]}, "--tool-call-parser"),
        ("chat/completions", {"tools": [WEATHER, WEATHER]}, "the same name"),
        ("chat/completions", {"tools": [function("a b")]}, "tools.0.function.name"),
        ("chat/completions", {"tool_choice": "required"}, "there are no tools"),
        ("chat/completions", {"tools": [CLOCK], "tool_choice": WEATHER}, "'weather', which is not"),
        ("chat/completions", {"messages": [BAD_CALL]}, "call to 'f' are not JSON"),
        ("chat/completions", {"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ("chat/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "only one format"),
        ("responses", {"previous_response_id": "r"}, "previous_response_id"),
        ("responses", {"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "function_call_output"),
        (
            "responses",
            {"input": [QUESTION | {"content": [{"type": "input_file"}]}]},
            "input_file",
        ),
        ("messages", {"messages": [QUESTION | {"content": [IMAGE]}]}, "takes no images"),
        ("messages", {"messages": [QUESTION | {"content": [{"type": "document"}]}]}, "tool_result"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(scripted, route, fields, cause):
    body = {"input": "Hi"} if route == "responses" else {"messages": [QUESTION], "max_tokens": 1}
    response = scripted.post(route, **body | fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), (
        response.text
    )


@pytest.mark.slow
def test_a_trained_model_uses_its_tool():
    flags = ["--max-model-len", 1024, "--kv-cache-memory-bytes", 2**29]
    with serving("ibm-granite/granite-3.1-1b-a400m-instruct", *flags) as server:
        question = {"role": "user", "content": "What is the weather in Oslo now?"}
        request = {"model": "base", "tools": [WEATHER, CLOCK], "temperature": 0, "max_tokens": 60}
        for choice in ("required", "auto"):
            first = chat(server, True, messages=[question], tool_choice=choice, **request).message
            (call,) = first.tool_calls
            assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
        result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, -7 degrees"}
        second = chat(server, False, messages=[question, first, result], **request)
        assert "-7" in second.message.content
