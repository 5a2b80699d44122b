"""A real server, driven by the official client, against the offline engine."""

import functools
import json
import shutil

import openai
import pytest

from compiled_lora import LoRAMix, SamplingParams
from compiled_lora.cli import main
from tests.models import WEIGHTS
from tests.server.conftest import KEY, serving

CHAT = [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    root, outside = tmp_path_factory.mktemp("root"), tiny().loras[0].lora_path
    for name, lora in (("team/late", 2), ("one", 0), ("two", 1), ("templated", 0), ("prying", 0)):
        shutil.copytree(tiny().loras[lora].lora_path, root / name)
    (root / "templated" / "chat_template.jinja").write_text("ab")
    (root / "prying" / "chat_template.jinja").write_text("{{ ''.__class__.__mro__[1] }}")
    (shutil.copytree(outside, root / "broken") / WEIGHTS).write_bytes(b"")
    (root / "linked").symlink_to(outside)
    (shutil.copytree(outside, root / "linked file") / WEIGHTS).unlink()
    (root / "linked file" / WEIGHTS).symlink_to(outside / WEIGHTS)
    return root


@pytest.fixture(scope="module")
def server(tiny, text_model, root):
    first, second = (str(lora.lora_path) for lora in tiny().loras[:2])
    flags = [
        "--enable-lora",
        "--max-lora-rank",
        64,
        "--lora-root",
        root,
        "--max-queued-requests",
        8,
    ]
    flags += ["--lora-modules", f"a={first}", json.dumps({"name": "b", "path": second})]
    with serving(text_model, *flags, "--allow-runtime-lora-updating") as server:
        yield server
    assert "Traceback" not in "".join(server.log)


def greedy(offline, lora, prompt="hi", **params):
    params = SamplingParams(temperature=0, **params)
    return offline.generate(prompt, params, lora_request=lora, use_tqdm=False)[0]


def complete(server, model, prompt="hi", **options):
    return server.client.completions.create(model=model, prompt=prompt, temperature=0, **options)


def test_the_base_each_adapter_and_a_mix(server, offline, llama):
    first, second, late = llama.loras[:3]
    mix = {"adapters": [{"name": "a", "scale": 0.5}, {"name": "b", "scale": -1}]}
    for model, extra, lora in [
        ("base", {}, None),
        ("a", {}, first),
        ("b", {}, second),
        ("team/late", {}, late),
        ("base", mix, LoRAMix([(first, 0.5), (second, -1)])),
    ]:
        (choice,) = complete(server, model, logprobs=0, extra_body=extra).choices
        (expected,) = greedy(offline, lora, logprobs=0).outputs
        assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
        assert sum(choice.logprobs.token_logprobs) == pytest.approx(
            expected.cumulative_logprob, abs=1e-3
        )
    cards = server.client.models.list().data
    assert [(card.id, card.parent) for card in cards[:2]] == [("base", None), ("a", "base")]
    assert cards[1].root == str(first.lora_path)


def test_streamed_equals_whole_for_many_prompts_and_answers(server):
    request = {"model": "a", "prompt": [[5, 6], [7]], "n": 3, "seed": 1, "max_tokens": 120}
    request |= {"temperature": 3, "stop": ["w1", "ab"], "logprobs": 2, "echo": True}
    whole = server.client.completions.create(**request)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.completions.create(**request, **options)
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [t for part in own for t in part.logprobs.tokens] == choice.logprobs.tokens
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        assert choice.logprobs.token_logprobs[0] is None
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert last.usage == whole.usage
    assert whole.usage.prompt_tokens == 3
    assert any(ord(c) > 127 and c != "\ufffd" for choice in whole.choices for c in choice.text)


def test_an_echo_alone_scores_the_prompt(server, offline):
    (choice,) = complete(server, "base", "abc", echo=True, max_tokens=0, logprobs=1).choices
    output = greedy(offline, None, "abc", prompt_logprobs=1)
    scores = [
        e[t].logprob
        for t, e in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (
        "abc",
        [*"abc"],
        [0, 1, 2],
    )
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(scores, abs=1e-4)


def test_chat(server, offline, llama):
    create, request = server.client.chat.completions.create, {"temperature": 0, "max_tokens": 9}
    whole = create(model="a", messages=CHAT, logprobs=True, top_logprobs=3, **request)
    expected = greedy(offline, llama.loras[0], "<user>héllo<assistant>", max_tokens=9).outputs[0]
    assert whole.choices[0].message.content == expected.text
    assert [len(token.top_logprobs) for token in whole.choices[0].logprobs.content] == [3] * 9
    parts = [{"role": "user", "content": [{"type": "text", "text": "héllo"}]}]
    deltas = [c.choices[0].delta for c in create(model="a", messages=parts, stream=True, **request)]
    assert (deltas[0].role, "".join(d.content for d in deltas)) == ("assistant", expected.text)
    assert create(model="templated", messages=CHAT, **request).usage.prompt_tokens == 2
    with pytest.raises(openai.BadRequestError, match="unsafe"):
        create(model="prying", messages=CHAT, **request)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"chat_template_kwargs": {"opening": "so"}}, "<user>héllo<assistant>so"),
        ({"chat_template_kwargs": {"opening": False}}, "<user>héllo<assistant>False"),
        ({"add_generation_prompt": False}, "<user>héllo"),
        ({"continue_final_message": True}, "<user>héllo"),
    ],
)
def test_a_chats_template_options(server, offline, fields, prompt):
    answer = server.post("chat/completions", messages=CHAT, temperature=0, max_tokens=9, **fields)
    expected = greedy(offline, None, prompt, max_tokens=9)
    assert answer.json()["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert answer.json()["choices"][0]["message"]["content"] == expected.outputs[0].text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
        ({"chat_template_kwargs": {"max_length": 3, "tokenize": True}}, "max_length, tokenize"),
        ({"chat_template_kwargs": {"tools": [{}]}}, "chat_template_kwargs.tools"),
        ({"chat_template_kwargs": {"messages": "x"}}, "messages"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "not compatible"),
        ({"chat_template": "{{ 1 }}"}, "'chat_template' is not supported"),
    ],
)
def test_template_options_that_are_refused(server, fields, cause):
    error = server.post("chat/completions", messages=CHAT, **fields).json()["error"]
    assert error["code"] == 400
    assert cause in error["message"]


def test_the_bytes_of_a_chats_tokens_spell_its_text(server):
    request = {"temperature": 3, "seed": 1, "max_tokens": 120, "logprobs": True}
    request["logit_bias"] = dict.fromkeys("012", -100)  # special tokens are not in the text
    (choice,) = server.client.chat.completions.create(model="a", messages=CHAT, **request).choices
    data = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert data.decode(errors="replace") == choice.message.content
    assert "\ufffd".encode() not in data


def test_the_developer_role_is_the_system_role(server):
    answers = [
        server.post("chat/completions", messages=[{"role": role, "content": "x"}], max_tokens=1)
        for role in ("developer", "system")
    ]
    assert [answer.json()["usage"]["prompt_tokens"] for answer in answers] == [20, 20]


def test_a_part_may_have_fields_that_ask_for_nothing_but_no_image(server):
    def ask(part):
        messages = [{"role": "user", "content": [part]}]
        return server.post("chat/completions", messages=messages, max_tokens=1)

    assert ask({"type": "text", "text": "", "metadata": {"a": 1}}).status_code == 200
    refusal = ask({"type": "image_url", "image_url": {"url": "data:,"}})
    assert (refusal.status_code, "this model takes no images" in refusal.text) == (400, True)


@pytest.mark.parametrize("temperature", [1, 1e39])
def test_a_json_schema_holds_even_for_a_random_model(server, temperature):
    fields = {"ok": {"type": "boolean"}, "kind": {"enum": ["café", "tea"]}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    create = functools.partial(server.client.chat.completions.create, temperature=temperature)
    for choice in create(model="b", messages=CHAT, n=6, response_format=wanted).choices:
        order = json.loads(choice.message.content)
        assert (order["ok"] in (True, False), order["kind"] in ("café", "tea")) == (True, True)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "nobody"}, 404, "nobody"),
        ({"model": "broken"}, 400, "empty"),
        ({"suffix": "x"}, 400, "suffix"),
        ({"best_of": 2}, 400, "best_of"),
        ({"stream_options": {"include_obfuscation": True}}, 400, "include_obfuscation"),
        ({"prompt": [320]}, 400, "outside the vocabulary"),
        ({"prompt": [-1]}, 400, "outside the vocabulary"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": "x" * 600}, 400, "max_model_len"),
        ({"prompt": "x" * 2**22}, 413, "bytes"),
        ({"prompt": ["x"] * 9}, 400, "8 answers"),
        ({"logit_bias": {"320": 1}}, 400, "outside the vocabulary"),
        ({"n": 129}, 400, "128"),
        ({"logprobs": 21}, 400, "20"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            400,
            "schema",
        ),
    ],
)
def test_a_bad_request_names_its_fault(server, body, status, message):
    response = server.post("completions", **{"model": "base", "prompt": "hi"} | body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert message in response.json()["error"]["message"]


def test_the_key_guards_all_but_health_and_metrics(server):
    wrong = {"Authorization": "Bearer other"}
    statuses = [
        server.http.get(path, headers=wrong).status_code
        for path in ("/health", "/metrics", "/v1/models")
    ]
    assert statuses == [200, 200, 401]
    for route in ("completions", "chat/completions", "load_lora_adapter", "unload_lora_adapter"):
        assert server.http.post(f"/v1/{route}", json={}, headers=wrong).status_code == 401
    assert server.http.post("/v1/completions", content=b"{}").status_code == 415


def test_load_reload_and_unload(server, offline, llama):
    def load(path, name='x"{y}', **options):
        return server.post(
            "load_lora_adapter", lora_name=name, lora_path=str(path), **options
        ).status_code

    def serves(lora):
        return complete(server, 'x"{y}').choices[0].text == greedy(offline, lora).outputs[0].text

    assert [load("one"), load("two"), load("one", "base"), load("one", "a\nb")] == [
        200,
        400,
        400,
        400,
    ]
    assert serves(llama.loras[0])
    assert [load(path, load_inplace=True) for path in ("two", "broken", "missing")] == [
        200,
        400,
        404,
    ]
    assert serves(llama.loras[1])
    statuses = [server.post("unload_lora_adapter", lora_name='x"{y}').status_code for _ in range(2)]
    assert statuses == [200, 404]


def test_nothing_outside_the_root_is_reached(server, root, llama):
    outside = llama.loras[0].lora_path
    for path in ("linked", "linked file", str(outside), f"../{outside.parent.name}/{outside.name}"):
        assert server.post("load_lora_adapter", lora_name="out", lora_path=path).status_code == 404
        assert server.post("completions", model=path, prompt="hi").status_code == 404


def test_a_full_queue_refuses_and_a_disconnect_frees_it(server):
    long = {"n": 8, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    before, aborted = server.metrics()["generation_tokens_total"], server.metrics().get("abort", 0)
    with server.client.completions.create(model="a", prompt="hi", stream=True, **long) as stream:
        next(stream)
        assert server.post("completions", prompt="hi").status_code == 429
        assert server.metrics()["kv_cache_usage_perc"] > 0
    server.wait_until(num_requests_running=0, kv_cache_usage_perc=0, abort=aborted + 8)
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(model="a", prompt="hi", timeout=0.1, **long)
    # The server may not yet have seen that this client has gone.
    statuses = (server.post("completions", prompt="hi").status_code for _ in range(5000))
    assert next(status for status in statuses if status != 429) == 200
    server.wait_until(num_requests_running=0, kv_cache_usage_perc=0)
    assert 0 < server.metrics()["generation_tokens_total"] - before < 8 * 500


def test_metrics_count_tokens_and_prefix_hits(server):
    before = server.metrics()
    usages = [complete(server, "a", [9] * 70, max_tokens=3).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 64]
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    after = server.metrics()
    assert [after[name] - before[name] for name in names] == [140, 6, 64, 2, 4]


def test_bench(server, tmp_path, capsys):
    command = ["bench", "--base-url", server.url, "--api-key", KEY, "--vocab-size", "300"]
    command += ["--num-prompts", "6", "--input-len", "3", "9", "--output-len", "5"]
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.png")]
    main([*command, "--models", "a", "b", "--request-rate", "50", *files])
    assert "first token p99 ms" in capsys.readouterr().out
    requests = json.loads((tmp_path / "run.json").read_text())["requests"]
    assert [(r["output_tokens"], len(r["chunks"])) for r in requests] == [(5, 5)] * 6
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="6 requests failed, the first with: 404"):
        main([*command, "--models", "nobody"])
