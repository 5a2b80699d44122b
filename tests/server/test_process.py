"""Starting, stopping and dying; and a soak."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from compiled_lora import LLM, SamplingParams
from compiled_lora.cli import main
from tests.distributed.conftest import workers
from tests.processes import spawn
from tests.server.conftest import serving

LONG = {"model": "base", "prompt": "hi", "max_tokens": 300, "extra_body": {"ignore_eos": True}}


def test_sigterm_drains(text_model):
    with serving(text_model) as server:
        assert server.post("unload_lora_adapter", lora_name="a").json()["error"]["code"] == 404
        engine, stream = (
            server.engine_process(),
            server.client.completions.create(stream=True, **LONG),
        )
        next(stream)
        server.process.terminate()
        engine.terminate()
        assert len(list(stream)) == 299
        assert server.process.wait(30) == 0
        assert not engine.is_running()


def test_when_the_engine_dies_requests_fail_and_so_does_the_server(text_model):
    with serving(text_model) as server:
        engine, stream = (
            server.engine_process(),
            server.client.completions.create(stream=True, **LONG),
        )
        next(stream)
        engine.kill()
        with pytest.raises(openai.APIError, match="the engine has died"):
            list(stream)
        assert server.process.wait(30) == 1


def test_a_bad_adapter_at_start_up_is_one_message(text_model):
    flags = ["--port", 0, "--no-compile", "--lora-modules", "a=/no/such/folder"]
    process = spawn("-m", "compiled_lora", "serve", text_model, *flags)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert errors.endswith("error: there is no folder /no/such/folder\n")
    assert "Traceback" not in errors


def test_a_chat_template_for_a_model_without_one(text_model, tmp_path):
    model, chat = (
        shutil.copytree(text_model, tmp_path / "model"),
        [{"role": "user", "content": "a"}],
    )
    (model / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match=r"no chat template: .*--chat-template"):
        LLM(model, compile=False, device="cpu").chat(chat)
    (tmp_path / "ours.jinja").write_text("{{ messages[0].content * 7 }}")
    with serving(model, "--chat-template", tmp_path / "ours.jinja") as server:
        answer = server.client.chat.completions.create(model="base", messages=chat, max_tokens=1)
    assert answer.usage.prompt_tokens == 7


def test_a_chat_template_that_is_none(tmp_path):
    (tmp_path / "empty").touch()
    for name, cause in (("missing", "neither Jinja nor a readable file"), ("empty", "no Jinja")):
        with pytest.raises(SystemExit, match=cause):
            main(["serve", "model", "--chat-template", str(tmp_path / name)])


@pytest.mark.parametrize("requests", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_soak(text_model, offline, llama, requests):
    loras = {"base": None} | {lora.lora_name: lora for lora in llama.loras}
    prompts = [[3 + index] * (5 + 25 * index) for index in range(4)]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    expected = {
        (name, index): offline.generate({"prompt_token_ids": prompt}, params, lora_request=lora)[
            0
        ].outputs[0]
        for name, lora in loras.items()
        for index, prompt in enumerate(prompts)
    }

    def ask(seed):
        rng = random.Random(seed)
        (name, index), kind = rng.choice(list(expected)), rng.random()
        request = {"model": name, "prompt": prompts[index], "temperature": 0, "logprobs": 0}
        request["extra_body"] = {"ignore_eos": True}
        create = server.client.completions.create
        try:
            if kind < 0.1:
                with pytest.raises(openai.BadRequestError):
                    create(**request | {"prompt": [10**6]})
                return "refused"
            if kind < 0.2:
                with create(**request, max_tokens=400, stream=True) as stream:
                    next(stream)
                return "left"
            answer = create(**request, max_tokens=6, stream=kind < 0.6)
            parts = [chunk.choices[0] for chunk in answer] if kind < 0.6 else answer.choices
        except openai.NotFoundError:
            assert name != "base"
            return "unloaded"
        assert "".join(part.text for part in parts) == expected[name, index].text
        total = sum(value for part in parts for value in part.logprobs.token_logprobs)
        assert total == pytest.approx(expected[name, index].cumulative_logprob, abs=1e-2)
        return "answered"

    def churn(rng):
        while not done.wait(0.02):
            lora = rng.choice(llama.loras)
            if rng.random() < 0.25:
                response = server.post("unload_lora_adapter", lora_name=lora.lora_name)
                assert response.status_code in (200, 404)
            else:
                fields = {"lora_name": lora.lora_name, "lora_path": str(lora.lora_path)}
                assert (
                    server.post("load_lora_adapter", load_inplace=True, **fields).status_code == 200
                )

    flags, done = (
        ["--allow-runtime-lora-updating", "--max-loras", 2, "--max-lora-rank", 48],
        threading.Event(),
    )
    with serving(text_model, *flags) as server, ThreadPoolExecutor(65) as clients:
        processes = [server.engine_process(), psutil.Process(server.process.pid)]
        churning, outcomes, memory = clients.submit(churn, random.Random(0)), [], []
        try:
            for half in (range(requests // 2), range(requests // 2, requests)):
                outcomes += clients.map(ask, half)
                memory.append(sum(process.memory_info().rss for process in processes))
        finally:
            done.set()
        churning.result()
        for lora in llama.loras:
            server.post("unload_lora_adapter", lora_name=lora.lora_name)
        empty = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        empty += ["lora_adapters", "lora_pool_usage_perc", "lora_host_bytes"]
        server.wait_until(**dict.fromkeys(empty, 0))
    assert "Traceback" not in "".join(server.log)
    assert outcomes.count("answered") > requests / 4
    assert {"refused", "left"} <= set(outcomes)
    assert memory[1] - memory[0] < 2**26


def test_an_idle_server_exits_when_a_rank_dies(text_model):
    with serving(text_model, "--tensor-parallel-size", 2) as server:
        assert server.client.completions.create(**LONG | {"max_tokens": 3}).usage.total_tokens == 5
        (worker,) = workers(server.process.pid)
        worker.kill()
        assert server.process.wait(10) == 1
    assert "rank 1 was killed" in "".join(server.log)
