"""A compiled server loses no answer, whatever else it is sent meanwhile."""

import contextlib
import json
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from compiled_lora import LLM, SamplingParams
from tests.models import WEIGHTS, edit_tensors
from tests.server.conftest import raw_completion, serving
from tests.tiny_tokenizers import pieces

PROMPTS = [[3 + index] * (5 + 25 * index) for index in range(4)]
SAMPLING = {"temperature": 3, "max_tokens": 12, "logprobs": 0, "ignore_eos": True}
CHAT = [{"role": "user", "content": "hi"}]
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
REFS = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(1200)}
CHAIN = {"$ref": "#/$defs/d0", "$defs": REFS | {"d1200": {"type": "null"}}}
BAD_REQUESTS = {
    "a token outside the vocabulary": {"prompt": [10**6]},
    "a prompt of 4 MiB": {"prompt": "a " * (2**21 - 64)},
    "objects as prompts": {"prompt": [{}] * 200_000},
    "a chain of references": {
        "prompt": "hi",
        "response_format": {"type": "json_schema", "json_schema": {"schema": CHAIN}},
    },
    "a template that loops": {"model": "looping", "messages": CHAT},
    "an adapter that overflows": {"model": "overflowing", "prompt": "hi"},
    "an adapter that overflows, streamed": {"model": "overflowing", "prompt": "hi", "stream": True},
}
IDLE = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
IDLE += ["lora_adapters", "lora_pool_usage_perc", "lora_host_bytes"]


@pytest.fixture
def model(llama, tmp_path):
    """At a high temperature it draws bytes that spell no character."""
    folder = shutil.copytree(llama.model, tmp_path / "model")
    pieces().save_pretrained(folder)
    return folder


@pytest.fixture
def root(llama, tmp_path):
    root = tmp_path / "root"
    for lora in llama.loras:
        shutil.copytree(lora.lora_path, root / lora.lora_name)
    for name in ("looping", "overflowing", "overwritten"):
        shutil.copytree(llama.loras[0].lora_path, root / name)
    (root / "looping" / "chat_template.jinja").write_text(LOOP)
    edit_tensors(root / "overflowing", lambda tensors: {k: v * 1e30 for k, v in tensors.items()})
    return root


def offline_answers(model, loras):
    """By the adapter's name and the seed, which also picks the prompt."""
    cases = [(name, seed) for name in loras for seed in range(4 * len(PROMPTS))]
    with contextlib.closing(LLM(model, compile=False, device="cpu")) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": PROMPTS[seed % len(PROMPTS)]} for _, seed in cases],
            [SamplingParams(seed=seed, **SAMPLING) for _, seed in cases],
            lora_request=[loras[name] for name, _ in cases],
            use_tqdm=False,
        )
    return {case: output.outputs[0] for case, output in zip(cases, outputs, strict=True)}


def check_answer(server, name, seed, expected, stream):
    request = SAMPLING | {"model": name, "prompt": PROMPTS[seed % len(PROMPTS)], "seed": seed}
    answer = server.client.completions.create(
        model=name, prompt=request["prompt"], stream=stream, extra_body=request
    )
    parts = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(part.text for part in parts) == expected.text
    assert parts[-1].finish_reason == "length"
    total = sum(value for part in parts for value in part.logprobs.token_logprobs)
    assert total == pytest.approx(expected.cumulative_logprob, abs=1e-2)


def check_refusal(server, body):
    response = server.post("chat/completions" if "messages" in body else "completions", **body)
    last_event = response.text.strip().rpartition("\n\n")[2].removeprefix("data: ")
    error = json.loads(last_event)["error"]
    assert error["code"] == 400, error
    if body.get("model") == "overflowing":
        assert "overflowing" in error["message"]


def leave(server, name):
    with server.client.completions.create(
        model=name, prompt="hi", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)


def churn(server, names, done):
    """Unload and reload adapters. One that is unloaded is found under the root again."""
    rng = random.Random(0)
    while not done.wait(0.02):
        name = rng.choice(names)
        if rng.random() < 0.25:
            assert server.post("unload_lora_adapter", lora_name=name).status_code in (200, 404)
        else:
            fields = {"lora_name": name, "lora_path": name, "load_inplace": True}
            assert server.post("load_lora_adapter", **fields).status_code == 200


def overwrite(server, weights, done):
    """`cp` over an adapter's weights as it is reloaded, which may fail, and must do no harm."""
    data = weights.read_bytes()
    fields = {"lora_name": "overwritten", "lora_path": "overwritten", "load_inplace": True}
    rng = random.Random(0)
    with ThreadPoolExecutor(1) as client:
        while not done.is_set():
            loading = client.submit(server.post, "load_lora_adapter", **fields)
            done.wait(rng.random() / 20)
            weights.write_bytes(data)
            assert loading.result().status_code in (200, 400, 409)


@pytest.mark.long
@pytest.mark.parametrize("requests", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_soak(model, root, llama, requests):
    adapters = {lora.lora_name: lora for lora in llama.loras}
    expected = offline_answers(model, adapters | {"base": None, "overwritten": llama.loras[0]})
    assert any("\ufffd" in answer.text for answer in expected.values())

    def ask(index):
        rng = random.Random(index)
        name, seed = rng.choice(list(expected))
        if index % 10 == 0:
            kind = list(BAD_REQUESTS)[index // 10 % len(BAD_REQUESTS)]
            check_refusal(server, BAD_REQUESTS[kind])
            return kind
        if index % 10 == 1:
            leave(server, name)
            return "left"
        check_answer(server, name, seed, expected[name, seed], stream=rng.random() < 0.5)
        return "answered"

    flags = ["--compile", "--lora-root", root, "--allow-runtime-lora-updating"]
    flags += ["--max-loras", 2, "--max-lora-rank", 48]
    unread = {"prompt": [5] * 400, "echo": True, "logprobs": 20, "n": 32, "stream": True}
    outcomes, memory, done = Counter(), [], threading.Event()
    with serving(model, *flags) as server, ThreadPoolExecutor(66) as clients:
        processes = [server.engine_process(), psutil.Process(server.process.pid)]
        server.post("load_lora_adapter", lora_name="overwritten", lora_path="overwritten")
        with server.send(raw_completion(**unread)) as stopped_reader:
            assert stopped_reader.recv(12) == b"HTTP/1.1 200"
            background = [
                clients.submit(churn, server, list(adapters), done),
                clients.submit(overwrite, server, root / "overwritten" / WEIGHTS, done),
            ]
            try:
                for half in (range(requests // 2), range(requests // 2, requests)):
                    outcomes.update(clients.map(ask, half))
                    memory.append(sum(process.memory_info().rss for process in processes))
            finally:
                done.set()
        for task in background:
            task.result()
        for folder in root.iterdir():
            server.post("unload_lora_adapter", lora_name=folder.name)
        server.wait_until(**dict.fromkeys(IDLE, 0))
    assert server.process.returncode == 0
    assert "Traceback" not in "".join(server.log)
    assert outcomes.keys() == {"answered", "left", *BAD_REQUESTS}
    assert outcomes["answered"] == 0.8 * requests
    assert memory[1] - memory[0] < 2**26
