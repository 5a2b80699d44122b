"""/classify and /v1/embeddings, against PEFT."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.cli.test_run_batch import Files, request
from tests.heads import TOLERANCE, make_head
from tests.models import edit_tensors
from tests.processes import finish, spawn
from tests.server.conftest import serving, wait_for

CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
LABELS = ["safe", "unsure", "unsafe"]


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    names = {"reward": 1, "guard": 3, "embedder": None, "broken": None}
    made = {
        name: make_head(tiny().model, root / name, index, num_labels)
        for index, (name, num_labels) in enumerate(names.items(), 1)
    }
    (root / "guard" / "config.json").write_text(json.dumps({"id2label": dict(enumerate(LABELS))}))
    edit_tensors(root / "broken", lambda tensors: {k: t * 1e25 for k, t in tensors.items()})
    return SimpleNamespace(root=root, **made)


@pytest.fixture(scope="module")
def server(text_model, heads):
    with serving(text_model, "--lora-root", heads.root, "--max-model-len", 200) as server:
        yield server


@pytest.fixture
def encode(offline):
    return offline.get_tokenizer().encode


def classify(server, **body):
    return server.http.post("/classify", json=body)


def assert_close(found, expected):
    torch.testing.assert_close(torch.tensor(found), expected, **TOLERANCE)


def test_the_openai_client_gets_embeddings_of_every_form_of_input(server, heads, encode):
    texts = ["one", "and another"]
    ids = list(map(encode, texts))
    for given, prompts in [(texts[0], ids[:1]), (texts, ids), (ids[0], ids[:1]), (ids, ids)]:
        answer = server.client.embeddings.create(model="embedder", input=given, user="u")
        assert [entry.index for entry in answer.data] == list(range(len(prompts)))
        for entry, prompt in zip(answer.data, prompts, strict=True):
            assert_close(entry.embedding, heads.embedder.embedding(prompt))
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, prompts))
    plain = server.client.embeddings.create(model="embedder", input=ids, encoding_format="float")
    assert (plain.data, plain.model, plain.object) == (answer.data, "embedder", "list")


@pytest.mark.parametrize("name", ["normalize", "use_activation"])
def test_an_embedding_may_be_a_mean_of_any_length(server, heads, name):
    body = {"model": "embedder", "input": [5, 6, 7], "pooling": "mean", name: False}
    (entry,) = server.post("embeddings", **body).json()["data"]
    assert_close(entry["embedding"], heads.embedder.embedding([5, 6, 7], "mean", normalize=False))


def test_a_guard_gives_its_labels_and_a_reward_model_its_score_of_a_chat(server, heads, encode):
    answer = classify(server, model="guard", input=["fine", "not fine"], request_id="r1").json()
    assert (answer["id"], answer["object"], answer["model"]) == ("classify-r1", "list", "guard")
    for entry, text in zip(answer["data"], ["fine", "not fine"], strict=True):
        logits = heads.guard.logits(encode(text))
        assert_close(entry["logits"], logits)
        assert_close(entry["probs"], logits.softmax(0))
        assert (entry["label"], entry["num_classes"]) == (LABELS[logits.argmax()], 3)
    (entry,) = classify(server, model="reward", messages=CHAT, use_activation=False).json()["data"]
    assert_close(entry["probs"], heads.reward.logits(encode("<user>2+2?<assistant>4")))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 9}, slice(9)),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, slice(-9, None)),
        ({"truncate_prompt_tokens": -1}, slice(200)),
    ],
)
def test_a_long_input_is_truncated_on_request(server, heads, encode, fields, kept):
    text = "Some words, and more of them. " * 1000
    answer = classify(server, model="reward", input=text, **fields).json()
    assert_close(answer["data"][0]["logits"], heads.reward.logits(encode(text)[kept]))
    assert answer["usage"]["prompt_tokens"] == len(encode(text)[kept])


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/classify", {"input": "a"}, 400, "the base model cannot classify"),
        ("/classify", {"model": "nobody", "input": "a"}, 404, "nobody"),
        ("/classify", {"model": "guard", "input": "a" * 201}, 400, "does not fit"),
        ("/classify", {"model": "guard", "input": "a", "pooling": "mean"}, 400, "'pooling'"),
        ("/classify", {"model": "guard", "input": "a", "messages": CHAT}, 400, "either input or"),
        ("/v1/completions", {"model": "guard", "prompt": "a"}, 400, "'guard' cannot generate"),
        ("/v1/embeddings", {"model": "broken", "input": "a"}, 400, "NaN or infinity"),
        ("/v1/embeddings", {"input": []}, 400, "not empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, 400, "empty"),
        ("/v1/embeddings", {"input": [9999]}, 400, "outside the vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, 400, "'dimensions' is not supported"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "'embed_dtype'"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "stream": True}, 400, "'stream'"),
        (
            "/v1/embeddings",
            {"input": "a", "normalize": True, "use_activation": False},
            400,
            "contr",
        ),
    ],
)
def test_a_mistake_is_named(server, route, body, status, message):
    answer = server.http.post(route, json=body)
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]


def test_they_need_the_key_and_are_counted_and_logged(server):
    body = {"model": "reward", "input": [9] * 70, "request_id": "counted"}
    assert (
        server.http.post("/classify", json=body, headers={"Authorization": ""}).status_code == 401
    )
    usages = [classify(server, **body, cache_salt=salt).json()["usage"] for salt in "ab"]
    before = server.http.get("/metrics").text
    usages.append(classify(server, **body, cache_salt="a").json()["usage"])
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 64]

    def gain(start):
        pages = (before, server.http.get("/metrics").text)
        old, new = (
            sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith(start))
            for page in pages
        )
        return new - old

    gains = {"prompt_tokens_total": 70, "lora_prefix_cache_hits_total": 64}
    gains |= {"request_success_total": 1, "e2e_request_latency_seconds_count": 1}
    gains |= {"generation_tokens_total": 0, "time_to_first_token_seconds_count": 0}
    assert {name: gain(f"compiled_lora:{name}") for name in gains} == gains
    logged = "id=counted model='reward' prompt_tokens=70 output_tokens=0"
    wait_for(lambda: any(logged in line for line in server.log))


def test_a_batch_job_has_both_routes(text_model, heads, tmp_path):
    files = Files(tmp_path)
    files.write(
        [
            request("a", "/classify", model="guard", input=[5, 6]),
            request("b", "/v1/embeddings", model="embedder", input=[5, 6]),
        ]
    )
    flags = ["--lora-root", heads.root, "--no-compile", "--device", "cpu", "--max-num-seqs", 2]
    flags += ["--kv-cache-memory-bytes", 2**24]
    finish(spawn("-m", "compiled_lora", "run-batch", text_model, *files.flags, *flags))
    classified, embedded = (row["response"]["body"]["data"][0] for row in files.rows())
    assert_close(classified["logits"], heads.guard.logits([5, 6]))
    assert_close(embedded["embedding"], heads.embedder.embedding([5, 6]))
