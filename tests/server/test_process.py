"""Starting, stopping and dying."""

import shutil

import openai
import pytest

from compiled_lora import LLM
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


@pytest.mark.long
def test_an_idle_server_exits_when_a_rank_dies(text_model):
    with serving(text_model, "--tensor-parallel-size", 2) as server:
        assert server.client.completions.create(**LONG | {"max_tokens": 3}).usage.total_tokens == 5
        (worker,) = workers(server.process.pid)
        worker.kill()
        assert server.process.wait(10) == 1
    assert "rank 1 was killed" in "".join(server.log)
