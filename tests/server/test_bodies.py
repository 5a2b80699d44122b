"""Whatever a body holds, it gets an answer or a short 4xx, and soon."""

import copy
import json
import random
import re
import shutil
import time

import pytest

from compiled_lora.server.config import ServingConfig
from compiled_lora.server.messages import ApiError
from compiled_lora.server.protocols.body import MAX_BODY_BYTES, MAX_ITEMS
from compiled_lora.server.protocols.chat import ChatCompletionRequest
from compiled_lora.server.protocols.completions import CompletionRequest
from compiled_lora.server.protocols.generation import Served
from compiled_lora.server.protocols.writer import openai_error
from tests.server.conftest import serving

CONFIG = ServingConfig("model", {}, ["base"], {})
MESSAGES = '"messages": [{"role": "user", "content": "hi"}]'


def job(fields):
    kind = ChatCompletionRequest if '"messages"' in fields else CompletionRequest
    data = f"{{{fields}}}".encode()
    assert len(data) <= MAX_BODY_BYTES
    return kind.parse(data).job(Served(CONFIG))


def refusal(fields):
    with pytest.raises(ApiError) as raised:
        job(fields)
    assert raised.value.status == 400
    return raised.value


def many(item, count=1_300_000):
    return f"[{','.join([item] * count)}]"


def entries(value, count=45_000):
    return "{" + ",".join(f'"k{index}":{value}' for index in range(count)) + "}"


LARGE = {
    "objects as prompts": lambda: f'"prompt": {many("{}")}',
    "fewer objects as prompts": lambda: f'"prompt": {many("{}", 99_000)}',
    "empty prompts": lambda: f'"prompt": {many("[]")}',
    "empty texts": lambda: f'"prompt": {many(json.dumps(""))}',
    "fractions as ids": lambda: f'"prompt": {many("0.5", 1_000_000)}',
    "lists of bad ids": lambda: f'"prompt": {many(many("null", 10), 70_000)}',
    "numbers as messages": lambda: f'"messages": {many("1")}',
    "empty messages": lambda: f'"messages": {many("{}", 99_000)}',
    "numbers as parts": lambda: f'"messages": [{{"role": "user", "content": {many("1")}}}]',
    "numbers as stops": lambda: f'"prompt": "a", "stop": {many("1")}',
    "a long stop": lambda: f'"prompt": "a", "stop": "{"a" * 4_000_000}"',
    "a long stop in a list": lambda: f'"prompt": "a", "stop": ["{"a" * 4_000_000}"]',
    "stop ids": lambda: f'"prompt": "a", "stop_token_ids": {many("1")}',
    "numbers as adapters": lambda: f'"prompt": "a", "adapters": {many("1")}',
    "biases": lambda: f'"prompt": "a", "logit_bias": {entries("[]")}',
    "variables": lambda: f'{MESSAGES}, "chat_template_kwargs": {entries("[]")}',
    "unknown fields": lambda: f'"prompt": "a", {entries(1, 99_000)[1:-1]}',
    "a long field": lambda: f'"prompt": "a", "{"a" * 4_000_000}": 1',
    "a long key": lambda: f'"prompt": "a", "logit_bias": {{"{"1" * 4_000_000}": 1}}',
    "a long number": lambda: f'"prompt": "a", "seed": {"9" * 4_000_000}',
    "a long number as text": lambda: f'"prompt": "a", "seed": "{"9" * 4_000_000}"',
    "allowed ids for many prompts": lambda: (
        f'"prompt": {many("[1]", 4096)}, "allowed_token_ids": {many("1", 100_000)}'
    ),
    "a deep list": lambda: f'"prompt": "a", "metadata": {"[" * 50_000}{"]" * 50_000}',
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.usefixtures("frozen_heap")
def test_a_large_bad_body_is_refused_quickly_and_briefly(name):
    fields = LARGE[name]()
    start = time.thread_time()
    error = refusal(fields)
    assert time.thread_time() - start < 1
    assert len(json.dumps(openai_error(error))) < 500


def test_large_good_bodies_pass():
    assert len(job(f'"prompt": {many(many("12345", 160), 4096)}').prompts) == 4096
    code = '{"a": ["\\\\", {}]} \\' * MAX_ITEMS
    assert job(f'"prompt": {json.dumps(code)}').prompts == [code]
    turns = many('{"role": "user", "content": [{"type": "text", "text": "hi"}]}', 5000)
    assert len(job(f'"messages": {turns}').prompts[0].messages) == 5000


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ('"prompt": [1, 2.5]', "prompt", "prompt.1: Input should be a valid integer"),
        ('"prompt": [[1], [2, "a"]]', "prompt", "prompt.1.1: Input should be a valid integer"),
        ('"prompt": ["a", 1]', "prompt", "prompt.1: Input should be a valid string"),
        ('"prompt": [{}]', "prompt", "prompt: Input should be text, token ids, or a list of"),
        ('"prompt": "a", "stop": ["a", 1]', "stop", "stop.1: Input should be a valid string"),
        ('"prompt": "a", "stop": 1', "stop", "stop: Input should be text or a list of texts"),
        ('"messages": [1]', "messages", "messages.0: Input should be an object"),
        ('"messages": [{"role": "a", "content": [1]}]', "messages", "messages.0.content.0: "),
        ('"messages": [{"role": "a", "content": null}]', "messages", "text or a list of parts"),
        (f'{MESSAGES}, "chat_template_kwargs": {{"a": []}}', "chat_template_kwargs", "a number, a"),
        (f'{MESSAGES}, "logprobs": true, "top_logprobs": 21', "top_logprobs", "between 0 and 20"),
        ('"prompt": "\\ud800"', None, "not valid JSON"),
        ('"prompt": "a", "\\udc00": 1', None, "not valid JSON"),
    ],
)
def test_an_error_names_the_real_cause(fields, param, cause):
    error = refusal(fields)
    assert cause in error.message
    assert error.param == param


def test_a_messages_content_reaches_the_engine_as_it_came():
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "b"}}]
    messages = [{"role": "user", "content": parts, "name": "n"}, {"role": "user", "content": "c"}]
    assert job(f'"messages": {json.dumps(messages)}').prompts[0].messages == messages


def test_an_error_that_quotes_a_lone_surrogate_can_be_sent():
    assert ApiError(400, "no \ud800").message.encode() == rb"no \ud800"


SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
SHARED = {"model": "a", "max_tokens": 2, "n": 2, "temperature": 1, "top_p": 0.9, "top_k": 5}
SHARED |= {"min_p": 0.1, "seed": 1, "min_tokens": 0, "stop": ["x"], "stop_token_ids": [4]}
SHARED |= {"presence_penalty": 0, "frequency_penalty": 1, "repetition_penalty": 1.1, "user": "u"}
SHARED |= {"logit_bias": {"5": 1}, "adapters": [{"name": "a", "scale": 0.5}], "ignore_eos": False}
SHARED |= {"stream": False, "stream_options": {"include_usage": True}, "skip_special_tokens": True}
SHARED |= {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
CHAT = [{"role": "system", "content": "a", "name": "b"}]
CHAT += [{"role": "user", "content": [{"type": "text", "text": "c"}]}]
CHAT_FIELDS = {"messages": CHAT, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2}
CHAT_FIELDS |= {"chat_template_kwargs": {"opening": "d"}, "continue_final_message": False}
NEWER = {"bad_words": ["ab"], "allowed_token_ids": [*range(300)], "priority": 1, "cache_salt": "s"}
NEWER |= {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}, "request_id": "r"}
NEWER |= {"truncate_prompt_tokens": 9, "include_stop_str_in_output": True, "max_tokens": 2}
EXTRAS = {"prompt_logprobs": 1, "return_token_ids": True, "structured_outputs": {"regex": "a+"}}
CALLED = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
HISTORY = [{"role": "assistant", "content": None, "tool_calls": [CALLED], "reasoning": "r"}]
HISTORY += [{"role": "tool", "tool_call_id": "c", "content": "d"}]
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}
TOOLS |= {"tool_choice": {"type": "function", "function": {"name": "f"}}, "messages": HISTORY}
ITEMS = [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}]
ITEMS += [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]}]
ITEMS += [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
ITEMS += [{"type": "function_call_output", "call_id": "c", "output": "d"}]
RESPONSE = {"input": ITEMS, "instructions": "e", "max_output_tokens": 2, "top_logprobs": 1}
RESPONSE |= {"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}], "stream": True}
RESPONSE |= {"tool_choice": "required", "reasoning": {"effort": "low"}, "metadata": {"a": "b"}}
BLOCKS = [
    {"type": "thinking", "thinking": "a"},
    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
]
RESULT = [
    {"type": "tool_result", "tool_use_id": "c", "content": "d"},
    {"type": "text", "text": "e"},
]
ANTHROPIC = {
    "messages": [{"role": "assistant", "content": BLOCKS}, {"role": "user", "content": RESULT}]
}
ANTHROPIC |= {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
ANTHROPIC |= {"system": "s", "thinking": {"type": "enabled", "budget_tokens": 1}}
VALID = [
    ("completions", NEWER | EXTRAS | {"prompt": "hi"}),
    ("chat/completions", NEWER | TOOLS),
    ("responses", RESPONSE | {"truncate_prompt_tokens": -1}),
    ("messages", ANTHROPIC | NEWER | {"stop_sequences": ["x"]}),
    ("messages/count_tokens", ANTHROPIC),
    ("../tokenize", {"messages": CHAT, "return_token_strs": True}),
    ("../detokenize", {"model": "a", "tokens": [5, 6]}),
    ("completions", SHARED | {"prompt": [[5, 6], [7]], "logprobs": 1, "echo": True}),
    ("completions", SHARED | {"prompt": "hi", "response_format": None, "stream": True}),
    ("chat/completions", SHARED | CHAT_FIELDS),
    ("load_lora_adapter", {"lora_name": "b", "lora_path": "a", "load_inplace": True}),
    ("unload_lora_adapter", {"lora_name": "b"}),
]
ODD = [None, True, False, 0, -1, 1, 3, 319, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, -0.0]
ODD += [1e-4, 1e-46, 1e39, 1e308, float("nan"), float("inf"), "", " ", "a", "1", "\0", "\ud800"]
ODD += ["é語", "..", "/", "a/../a", "~x", "a" * 300, "a" * 5000, "%s{0}{{ 1 }}", "</s>", "#"]
ODD += [[], [[]], [""], [None], [0], [-1], [2**70], [{}], {}, {"": None}, {"$ref": "#"}]
ODD += [{"-1": 1}, {"9" * 30: 1}, {"type": "text"}, json.loads("[" * 150 + "]" * 150)]
NAMES = [*SHARED, *CHAT_FIELDS, "prompt_logprobs", "detokenize", "tools", "self", "role", "$ref"]


def places(value):
    """Each container in a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value))):
            yield value, key
            yield from places(value[key])


def mutated(body, rng):
    body = copy.deepcopy(body)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not body:
            break
        (container, key), odd = rng.choice(list(places(body))), copy.deepcopy(rng.choice(ODD))
        if (kind := rng.random()) < 0.15:
            del container[key]
        else:
            container[rng.choice(NAMES) if kind < 0.3 and isinstance(key, str) else key] = odd
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


@pytest.mark.parametrize("requests", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.long
def test_any_body_gets_an_answer_or_a_4xx(text_model, llama, tmp_path, requests):
    shutil.copytree(llama.loras[0].lora_path, tmp_path / "a")
    flags = ["--lora-root", tmp_path, "--allow-runtime-lora-updating", "--max-model-len", 64]
    statuses, faults = [], []
    with serving(text_model, *flags) as server:
        assert [server.post(route, **body).status_code for route, body in VALID] == [200] * len(
            VALID
        )
        for rng in map(random.Random, range(requests)):
            route, body = rng.choice(VALID)
            data, headers = mutated(body, rng), {"Content-Type": "application/json"}
            response = server.http.post(f"/v1/{route}", content=data, headers=headers)
            statuses.append(response.status_code)
            if response.is_server_error or re.search("server_error|api_error", response.text):
                faults.append((route, data, response.text))
            elif response.is_client_error:
                error = response.json()["error"]
                assert route.startswith("messages") or error["code"] == response.status_code
                assert error["message"]
    assert faults == []
    assert "Traceback" not in "".join(server.log)
    assert min(statuses.count(200), statuses.count(400)) > requests / 10
