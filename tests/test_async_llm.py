"""`AsyncLLM`, against the offline engine."""

import asyncio
import gc
import threading
import time
from unittest import mock

import pytest

from compiled_lora import (
    AdapterError,
    AsyncLLM,
    LoRARequest,
    RankError,
    RequestError,
    SamplingParams,
)
from compiled_lora.adapters.peft import files
from compiled_lora.engine.request_state import RequestState
from compiled_lora.runner.executor import Executor
from compiled_lora.runner.model_runner import ModelRunner
from tests.conftest import CPU
from tests.devices import DEVICES
from tests.models import VOCAB, random_prompt, scored
from tests.processes import run_python

LONG = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
PROMPT = random_prompt(5)


@pytest.fixture
def run(llama):
    """run(scenario, **settings): await `scenario(engine)` on an engine of its own."""

    def run(scenario, **settings):
        async def main():
            async with AsyncLLM(llama.model, **CPU | {"compile": False} | settings) as engine:
                return await asyncio.wait_for(scenario(engine), 120)

        return asyncio.run(main())

    return run


async def collect(outputs):
    return [output async for output in outputs]


async def last_answer(outputs):
    *_, last = await collect(outputs)
    assert last.finished
    return last.outputs[0]


def stepping_threads():
    return [thread for thread in threading.enumerate() if thread.name == "compiled_lora-step"]


@pytest.mark.parametrize("device", DEVICES)
def test_concurrent_requests_stream_pefts_answers(llama, run, device):
    async def scenario(engine):
        streams = [
            engine.generate(random_prompt(5 + 40 * i, i), scored(30), f"r{i}", lora_request=lora)
            for i, lora in enumerate([*llama.loras, None])
        ]
        return await asyncio.gather(*map(collect, streams))

    on_gpu = {"compile": True, "dtype": "float32", "gpu_memory_utilization": 0.03}
    settings = {"device": device} | (on_gpu if device == "cuda" else {})
    for index, (*earlier, last) in enumerate(run(scenario, **settings)):
        assert (last.request_id, last.finished) == (f"r{index}", True)
        llama.oracle.assert_matches(last)
        tokens = last.outputs[0].token_ids
        lengths = [len(output.outputs[0].token_ids) for output in earlier]
        assert lengths == sorted(set(lengths)) != []
        assert [o.outputs[0].token_ids for o in earlier] == [tokens[:n] for n in lengths]
        assert not any(output.finished for output in earlier)
    assert not stepping_threads()


def test_a_bad_request_raises_and_its_id_is_free_again(run):
    async def scenario(engine):
        with pytest.raises(RequestError, match="outside the vocabulary") as caught:
            await collect(engine.generate({"prompt_token_ids": [VOCAB]}, LONG, "a"))
        assert caught.value.param == "prompt"
        with pytest.raises(AdapterError, match="no folder"):
            await collect(engine.generate(PROMPT, LONG, "a", LoRARequest("x", 1, "/no/such")))
        running = engine.generate(PROMPT, LONG, "a")
        await anext(running)
        with pytest.raises(RequestError, match="already running"):
            await collect(engine.generate(PROMPT, LONG, "a"))
        assert (await last_answer(running)).finish_reason == "length"

    run(scenario)


def test_an_abort_gives_a_last_output_and_spares_the_others(run):
    async def scenario(engine):
        aborted, other = (engine.generate(PROMPT, LONG, name) for name in "ab")
        await asyncio.gather(anext(aborted), anext(other))
        await engine.abort(["a", "unknown"])
        return await asyncio.gather(last_answer(aborted), last_answer(other))

    aborted, other = run(scenario)
    assert (aborted.finish_reason, other.finish_reason) == ("abort", "length")
    assert 0 < len(aborted.token_ids) < len(other.token_ids) == 400
    assert aborted.token_ids == other.token_ids[: len(aborted.token_ids)]


@pytest.mark.parametrize("moment", ["reading its adapter", "generating"])
@pytest.mark.parametrize("how", ["cancel", "abort"])
def test_a_request_that_is_given_up_frees_its_place(llama, run, monkeypatch, moment, how):
    reading, may_read, read = threading.Event(), threading.Event(), files.read_tensors
    monkeypatch.setattr(
        files, "read_tensors", lambda path: reading.set() or (may_read.wait(60) and read(path))
    )
    executed = mock.create_autospec(Executor.execute, side_effect=Executor.execute)
    monkeypatch.setattr(Executor, "execute", executed)

    async def scenario(engine):
        stream = engine.generate(PROMPT, LONG, "a", llama.loras[0])
        if moment == "generating":
            may_read.set()
            await anext(stream)
        task = asyncio.create_task(last_answer(stream))
        await asyncio.to_thread(reading.wait, 60)
        task.cancel() if how == "cancel" else await engine.abort("a")
        await asyncio.sleep(0.05)
        may_read.set()
        await asyncio.wait([task])
        assert task.cancelled() if how == "cancel" else task.result().finish_reason == "abort"
        while not await engine.list_loras():
            await asyncio.sleep(0.01)
        # There is one place, so this could run only after all of the other's 400 steps.
        assert len((await last_answer(engine.generate(PROMPT, scored(3), "a"))).token_ids) == 3

    run(scenario, max_num_seqs=1)
    assert executed.call_count < 200


def test_an_aborted_id_is_free_at_once(run):
    async def scenario(engine):
        first = engine.generate(PROMPT, LONG, "a")
        await anext(first)
        await engine.abort("a")
        second = engine.generate(PROMPT, LONG, "a")
        await anext(second)
        assert (await last_answer(first)).finish_reason == "abort"
        await engine.abort("a")
        assert (await last_answer(second)).finish_reason == "abort"

    run(scenario)


def test_a_new_adapter_is_read_once_however_many_requests_come_for_it(llama, run, monkeypatch):
    original = files.read_tensors
    read = mock.Mock(side_effect=lambda path: time.sleep(0.3) or original(path))
    monkeypatch.setattr(files, "read_tensors", read)

    async def scenario(engine):
        streams = (engine.generate(PROMPT, scored(2), str(i), llama.loras[0]) for i in range(8))
        return await asyncio.gather(*map(collect, streams))

    for outputs in run(scenario):
        llama.oracle.assert_matches(outputs[-1])
    assert read.call_count == 1


def test_an_idle_engine_leaves_the_device_alone(run):
    async def scenario(_):
        with mock.patch.object(ModelRunner, "synchronize") as synchronize:
            await asyncio.sleep(1.5)
        synchronize.assert_not_called()

    run(scenario)


def test_adapters_are_added_pinned_and_removed(llama, run):
    async def scenario(engine):
        lora = llama.loras[0]
        assert [await engine.add_lora(lora), await engine.add_lora(lora)] == [True, False]
        assert await engine.pin_lora(1)
        stream = engine.generate(PROMPT, scored(40), "a", lora)
        await anext(stream)
        assert await engine.list_loras() == {1}
        assert [await engine.remove_lora(1), await engine.remove_lora(1)] == [True, False]
        return await collect(stream)

    llama.oracle.assert_matches(run(scenario)[-1])


def test_a_failed_step_ends_its_requests_and_the_engine_goes_on(llama, run, caplog):
    async def scenario(engine):
        streams = [engine.generate(PROMPT, LONG, name, llama.loras[0]) for name in "ab"]
        await asyncio.gather(*map(anext, streams))
        with mock.patch.object(Executor, "execute", side_effect=ValueError("broken kernel")):
            for answer in await asyncio.gather(*map(last_answer, streams)):
                assert answer.finish_reason == "error"
                assert answer.stop_reason == "the engine's step failed with ValueError"
        return await collect(engine.generate(PROMPT, scored(), "a", llama.loras[0]))

    llama.oracle.assert_matches(run(scenario)[-1])
    assert "Traceback" in caplog.text
    assert "broken kernel" in caplog.text


@pytest.mark.parametrize("error", [RuntimeError("device lost"), RankError("device lost")])
def test_a_lost_engine_ends_its_requests_and_refuses_more(run, error):
    async def scenario(engine):
        stream = engine.generate(PROMPT, LONG, "a")
        await anext(stream)
        fail = mock.Mock(side_effect=error)
        with mock.patch.multiple(Executor, execute=fail, check_health=fail):
            assert type(error).__name__ in (await last_answer(stream)).stop_reason
            await asyncio.to_thread(stepping_threads()[0].join) if stepping_threads() else None
        with pytest.raises(type(error), match="device lost"):
            await collect(engine.generate(PROMPT, LONG, "b"))

    run(scenario)


def test_an_output_that_cannot_be_built_ends_only_its_request(run):
    build = RequestState.output

    def output(request):
        return 1 / 0 if request.request_id == "bad" else build(request)

    async def scenario(engine):
        with mock.patch.object(RequestState, "output", output):
            each = (engine.generate(PROMPT, scored(), name) for name in ("bad", "good"))
            return await asyncio.gather(*map(last_answer, each))

    bad, good = run(scenario)
    assert bad.stop_reason == "building the output failed with ZeroDivisionError"
    assert good.finish_reason == "length"


def test_requests_that_wait_for_a_slow_adapter_hold_up_no_others(llama, run, monkeypatch):
    may_read, read = threading.Event(), files.read_tensors
    monkeypatch.setattr(files, "read_tensors", lambda path: may_read.wait(60) and read(path))

    async def scenario(engine):
        each = (engine.generate(PROMPT, scored(1), str(i), llama.loras[0]) for i in range(70))
        waiting = asyncio.gather(*map(last_answer, each))
        await asyncio.sleep(0.2)
        try:
            await asyncio.wait_for(last_answer(engine.generate(PROMPT, scored(), "base")), 30)
        finally:
            may_read.set()
        return await waiting

    assert {answer.finish_reason for answer in run(scenario)} == {"length"}


def test_closing_ends_the_open_requests(run):
    async def scenario(engine):
        stream = engine.generate(PROMPT, LONG, "a")
        await anext(stream)
        await engine.close()
        assert (await last_answer(stream)).finish_reason == "abort"
        with pytest.raises(RequestError, match="closed"):
            await collect(engine.generate(PROMPT, LONG, "b"))
        with pytest.raises(RequestError, match="closed"):
            await engine.add_lora(LoRARequest("a", 1, "anywhere"))

    run(scenario)


def test_an_engine_serves_one_event_loop_after_another_and_stops_when_dropped(llama):
    engine = AsyncLLM(llama.model, compile=False, **CPU)
    first, second = (asyncio.run(last_answer(engine.generate(PROMPT, scored(), "a"))) for _ in "12")
    assert first.token_ids == second.token_ids
    (thread,) = stepping_threads()
    del engine
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_python_exits_cleanly_with_a_request_in_flight(llama):
    code = """
import asyncio, sys
from compiled_lora import AsyncLLM, SamplingParams
engine = AsyncLLM(sys.argv[1], compile=False, skip_tokenizer_init=True, device="cpu")
params = SamplingParams(max_tokens=500, ignore_eos=True)
stream = engine.generate({"prompt_token_ids": [5]}, params, "a")
async def main():
    print((await anext(stream)).finished)
asyncio.new_event_loop().run_until_complete(main())
"""
    assert run_python("-c", code, llama.model) == "False\n"
