"""vLLM's further fields, and the routes that do not generate, on a real server."""

import json
import shutil

import pytest

import compiled_lora
from tests.server.conftest import serving
from tests.tiny_tokenizers import byte_level

CHAT = [{"role": "user", "content": "hi"}]
PROMPTS = {"completions": {"prompt": "<user>hi<assistant>"}, "chat/completions": {"messages": CHAT}}
each_route = pytest.mark.parametrize("route", PROMPTS)


@pytest.fixture(scope="module")
def server(tiny, text_model, tmp_path_factory):
    adapter = shutil.copytree(tiny().loras[0].lora_path, tmp_path_factory.mktemp("own") / "a")
    (adapter / "chat_template.jinja").write_text("{{ 'own' }}")
    flags = ["--lora-modules", f"team/a={adapter}", "--max-logprobs", 30]
    flags += [
        "--trust-request-chat-template",
        "--override-generation-config",
        '{"max_new_tokens": 12}',
    ]
    with serving(text_model, *flags, "--default-chat-template-kwargs", '{"opening": ""}') as server:
        yield server


def ask(server, route, **fields):
    body = PROMPTS[route] | {"temperature": 0, "max_tokens": 4} | fields
    response = server.post(route, **body)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[6:7] == "{"]


def text_of(answer):
    (choice,) = answer["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@each_route
def test_token_ids_and_prompt_logprobs_are_the_engines(server, offline, route):
    params = compiled_lora.SamplingParams(temperature=0, max_tokens=4, prompt_logprobs=25)
    (expected,) = offline.generate(PROMPTS["completions"]["prompt"], params)
    answer = ask(server, route, return_token_ids=True, prompt_logprobs=25)
    choice = answer["choices"][0]
    about_prompt = choice if route == "completions" else answer
    assert choice["token_ids"] == expected.outputs[0].token_ids
    assert about_prompt["prompt_token_ids"] == expected.prompt_token_ids
    first, *scored = about_prompt["prompt_logprobs"]
    assert first is None
    for ours, theirs in zip(scored, expected.prompt_logprobs[1:], strict=True):
        assert {int(t): e["logprob"] for t, e in ours.items()} == pytest.approx(
            {token: entry.logprob for token, entry in theirs.items()}, abs=1e-4
        )
    chunks = ask(server, route, return_token_ids=True, stream=True)
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == choice["token_ids"]


def test_tokens_can_be_named_by_their_ids(server):
    fields = {"return_tokens_as_token_ids": True, "allowed_token_ids": [9], "max_tokens": 1}
    logprobs = ask(server, "completions", logprobs=0, **fields)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], list(logprobs["top_logprobs"][0])) == (["token_id:9"],) * 2
    logprobs = ask(server, "chat/completions", logprobs=True, **fields)["choices"][0]["logprobs"]
    assert logprobs["content"][0]["token"] == "token_id:9"


@each_route
def test_usage_can_come_with_every_chunk(server, route):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = ask(server, route, stream=True, stream_options=options, allowed_token_ids=[9])
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 4]


@each_route
@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["12"]}},
        {"structured_outputs": {"regex": "12"}},
        {"structured_outputs": {"grammar": 'root ::= "12"'}},
        {"structured_outputs": {"json": {"const": 12}}},
        {"guided_choice": ["12"]},
        {"guided_regex": "12", "guided_decoding_backend": "outlines"},
        {"guided_grammar": 'root ::= "12"'},
        {"guided_json": '{"const": 12}'},
    ],
    ids=str,
)
def test_each_spelling_of_a_constraint(server, route, fields):
    assert text_of(ask(server, route, **fields)) == "12"


@each_route
def test_a_loop_ends_with_its_own_reason(server, route):
    detection = {"max_pattern_size": 1, "min_count": 3}
    answer = ask(server, route, allowed_token_ids=[9], repetition_detection=detection)
    assert (answer["choices"][0]["finish_reason"], len(text_of(answer))) == ("repetition", 3)


def test_truncation_keeps_the_side_that_is_asked_for(server):
    def kept(prompt, **fields):
        answer = ask(server, "completions", prompt=prompt, return_token_ids=True, **fields)
        return byte_level().decode(answer["choices"][0]["prompt_token_ids"])

    long = f"start{'x' * 10**6}end"
    assert kept("abcdef", truncate_prompt_tokens=2) == "ef"
    assert kept(byte_level().encode("abcdef"), truncate_prompt_tokens=9) == "abcdef"
    assert kept(long, truncate_prompt_tokens=5, truncation_side="right") == "start"
    assert kept(long, truncate_prompt_tokens=-1) == long[-(512 - 4) :]


def test_a_salt_keeps_the_cache_apart(server):
    def num_cached(salt):
        usage = ask(server, "completions", prompt="salted " * 20, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert list(map(num_cached, "aba")) == [0, 0, 128]


def test_the_servers_defaults_and_limits(server):
    for max_tokens in (None, 99):
        answer = ask(server, "chat/completions", max_tokens=max_tokens, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 12
    assert "between 0 and 30" in server.post("completions", prompt="a", logprobs=31).text
    assert (
        ask(server, "chat/completions", chat_template="{{ 'ab' }}")["usage"]["prompt_tokens"] == 2
    )
    assert "no Jinja" in server.post("chat/completions", messages=CHAT, chat_template=__file__).text
    assert ask(server, "completions", request_id="mine", priority=-3)["id"] == "cmpl-mine"


def test_tokenising_goes_by_the_adapter(server):
    def tokenize(**body):
        return server.http.post("/tokenize", json=body)

    found = tokenize(prompt="é!", return_token_strs=True).json()
    ids = byte_level().encode("é!")
    assert found == {"count": 3, "max_model_len": 512, "tokens": ids, "token_strs": ["Ã", "©", "!"]}
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "é!"}
    assert tokenize(messages=CHAT).json()["count"] == len("<user>hi<assistant>")
    assert tokenize(messages=CHAT, model="team/a").json()["count"] == len("own")
    assert [tokenize(prompt="x" * size).json()["count"] for size in (0, 5000)] == [0, 5000]
    assert "262,144 tokens" in tokenize(prompt="x" * 4 * 10**6).text
    assert [tokenize().status_code, tokenize(prompt="a", model="b").status_code] == [400, 404]
    assert server.http.post("/detokenize", json={"tokens": [320]}).status_code == 400
    info = server.http.get("/tokenizer_info", params={"model": "team/a"}).json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", "{{ 'own' }}")


def test_the_small_routes(server):
    stranger = {"Authorization": ""}
    assert server.http.get("/version", headers=stranger).json() == {
        "version": compiled_lora.__version__
    }
    assert [
        server.http.request(m, "/ping", headers=stranger).status_code for m in ("GET", "POST")
    ] == [200] * 2
    assert server.client.models.retrieve("team/a").parent == "base"
    assert server.http.get("/v1/models/nobody").status_code == 404
    for path in ("/tokenize", "/detokenize", "/v1/responses", "/v1/messages/count_tokens"):
        assert server.http.post(path, json={}, headers=stranger).status_code == 401
    assert server.http.get("/tokenizer_info", headers=stranger).status_code == 401


def test_openapi_describes_every_body(server):
    document = server.http.get("/openapi.json").json()
    body = document["paths"]["/v1/messages"]["post"]["requestBody"]["content"]["application/json"]
    schemas = document["components"]["schemas"]
    assert "stop_sequences" in schemas[body["schema"]["$ref"].rpartition("/")[2]]["properties"]
    references = json.dumps(document).split('"$ref": "#/components/schemas/')[1:]
    assert {text.partition('"')[0] for text in references} <= schemas.keys()
