"""The engine's side of the pipe, under faults that no request can cause."""

import gc
import multiprocessing
import threading
from unittest import mock

import pytest

from compiled_lora import SamplingParams
from compiled_lora.engine.input_processor import InputProcessor
from compiled_lora.runner.executor import Executor
from compiled_lora.server.engine_process import EngineProcess
from compiled_lora.server.messages import Job, Ready, RemoteCall, Reply, ServingConfig
from tests.conftest import CPU
from tests.models import VOCAB


@pytest.fixture
def generate(llama):
    """generate(token): the error that refuses a job for this prompt, or else its last delta."""
    ours, theirs = multiprocessing.Pipe()
    config = ServingConfig(str(llama.model), CPU | {"compile": False}, ["base"], {}, None, None)
    thread = threading.Thread(target=EngineProcess(config, theirs).run)
    thread.start()
    assert ours.recv() == Ready(512)

    def receive():
        assert ours.poll(60)
        return ours.recv()

    def generate(token):
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        job = Job([{"prompt_token_ids": [token]}], params, "base", [], None, False, False)
        ours.send(RemoteCall(1, "generate", (1, job)))
        first = receive()
        if isinstance(first, Reply) and isinstance(first.value, Exception):
            return first.value
        ((progress,),) = (message for message in (first, receive()) if isinstance(message, list))
        return progress.deltas[-1]

    yield generate
    ours.send(None)
    thread.join(60)
    gc.unfreeze()
    assert not thread.is_alive()


def test_only_the_users_own_mistake_is_a_400(generate, caplog):
    error = generate(VOCAB)
    assert (error.status, error.param) == (400, "prompt")
    assert not caplog.text
    with mock.patch.object(InputProcessor, "process", side_effect=ValueError("a fault of ours")):
        error = generate(5)
    assert error.status == 500
    assert "a fault of ours" in caplog.text


def test_a_failed_step_is_its_requests_last_event_and_not_the_servers(generate):
    with mock.patch.object(Executor, "execute", side_effect=MemoryError("no room")):
        failed = generate(5)
    assert failed.finish_reason == "error"
    assert failed.stop_reason.startswith("the engine's step failed with")
    assert "no room" not in failed.stop_reason
    assert generate(5).finish_reason == "length"
