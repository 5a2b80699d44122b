"""Sleep, pause and resetting the prefix cache, above the executor."""

import asyncio
import dataclasses
from unittest import mock

import pytest
import torch

from compiled_lora import LLM, AsyncLLM, RequestError, SamplingParams
from compiled_lora.adapters.manager import AdapterManager
from compiled_lora.runner.executor import Executor
from compiled_lora.runner.model_runner import ModelRunner
from tests.conftest import CPU
from tests.distributed.conftest import TWO, ranks_on_threads  # noqa: F401
from tests.models import generate, random_prompt, scored

SLEEPS = CPU | {"compile": False, "enable_sleep_mode": True, "kv_cache_memory_bytes": 2**24}
SLEEPS |= {"max_loras": 8, "max_lora_rank": 64, "max_num_seqs": 8}
SEEDED = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, frequency_penalty=1.5)
LONG = dataclasses.replace(SEEDED, max_tokens=150)
PROMPT = random_prompt(70)


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Has a sleep on the CPU lose what one on a GPU loses, and fails whatever runs meanwhile."""
    device = mock.Mock(asleep=set(), has_room=True, runs_while_asleep=0)
    sleep, wake_up, forward = Executor.sleep, Executor.wake_up, ModelRunner.forward

    @torch.inference_mode()
    def losing_sleep(executor):
        for runner in filter(None, (executor.runner, executor.draft_runner)):
            state = runner.decoder.state()
            for name in runner.decoder.resizable_state():
                state[name].zero_()
        executor.runner._sampler.counts.table.zero_()  # noqa: SLF001
        sleep(executor)
        device.asleep = {"weights", "kv_cache"}

    def wake_up_if_there_is_room(executor, tags):
        if not device.has_room:
            raise torch.OutOfMemoryError("waking takes 9 GiB")
        wake_up(executor, tags)
        device.asleep -= set(tags)

    def watched_forward(*arguments):
        device.runs_while_asleep += bool(device.asleep)
        return forward(*arguments)

    monkeypatch.setattr(Executor, "sleep", losing_sleep)
    monkeypatch.setattr(Executor, "wake_up", wake_up_if_there_is_room)
    monkeypatch.setattr(ModelRunner, "forward", watched_forward)
    yield device
    assert not device.runs_while_asleep


@pytest.fixture
def llm(llama):
    with LLM(llama.model, **SLEEPS) as llm:
        yield llm


def token_ids(output):
    return [answer.token_ids for answer in output.outputs]


def run_out(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    return outputs


def test_after_waking_the_answers_are_the_same_and_no_prefix_is_left(llm, llama):
    llm.llm_engine.add_lora(llama.loras[1])
    llm.llm_engine.pin_lora(llama.loras[1].lora_int_id)
    generate(llm, llama.loras[:2], [130, 70])
    for change in (llm.sleep, llm.sleep):
        change()
        assert llm.is_sleeping()
    llm.llm_engine.add_lora(llama.loras[2])
    llm.llm_engine.pin_lora(llama.loras[2].lora_int_id)
    with pytest.raises(RequestError, match=r"asleep.*call wake_up"):
        llm.generate(PROMPT)
    for change in (llm.wake_up, llm.wake_up):
        change()
        assert not llm.is_sleeping()
    params = dataclasses.replace(scored(), prompt_logprobs=None)
    for output in generate(llm, llama.loras[:3], [130, 70, 5], params):
        llama.oracle.assert_matches(output)
        assert output.num_cached_tokens == 0


@pytest.mark.parametrize(
    ("family", "device_name", "has_draft"),
    [
        ("llama", "cpu", False),
        ("llama", "cpu", True),
        ("qwen3_next", "cpu", False),
        pytest.param("llama", "cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_open_requests_outlast_sleeps(tiny, family, device_name, has_draft):
    own = tiny(family)
    draft = {"method": "draft_model", "model": str(own.model), "num_speculative_tokens": 2}
    settings = {"speculative_config": draft | {"adaptive": False} if has_draft else None}
    prompts = [random_prompt(length, length) for length in (5, 150, 70)]
    params = [SEEDED, dataclasses.replace(SEEDED, n=3), SEEDED]
    loras = [own.loras[0], own.loras[1], None]
    with LLM(own.model, **SLEEPS | settings | {"device": device_name, "dtype": "float32"}) as llm:
        expected = llm.generate(prompts, params, lora_request=loras)
        llm.reset_prefix_cache()
        engine, outputs = llm.llm_engine, {}
        for index, lora in enumerate(loras):
            engine.add_request(str(index), prompts[index], params[index], lora_request=lora)
        for num_steps in (0, 1, 2, 5):
            for _ in range(num_steps):
                outputs |= {output.request_id: output for output in engine.step()}
            llm.sleep()
            with pytest.raises(RequestError, match="asleep"):
                engine.step()
            llm.wake_up()
        assert engine.has_unfinished_requests()
        outputs |= run_out(engine)
    assert [token_ids(outputs[name]) for name in "012"] == list(map(token_ids, expected))


def test_the_adapter_of_a_request_that_is_aborted_in_its_sleep_is_uploaded_again(llm, llama):
    llm.llm_engine.add_request("a", PROMPT, LONG, lora_request=llama.loras[0])
    for _ in range(3):
        llm.llm_engine.step()
    llm.sleep()
    llm.llm_engine.abort_request("a")
    llm.wake_up()
    llama.oracle.assert_matches(*generate(llm, llama.loras[:1], [9]))


@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "abort")])
def test_a_sleep_may_end_the_open_requests_first(llm, mode, reason):
    llm.llm_engine.add_request("a", PROMPT, SEEDED)
    llm.sleep(mode=mode)
    stats = llm.llm_engine.core.stats()
    assert stats.num_requests_waiting == stats.num_requests_running == 0
    llm.wake_up()
    assert run_out(llm.llm_engine)["a"].outputs[0].finish_reason == reason


@pytest.mark.parametrize("order", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_it_wakes_in_two_parts(llm, llama, device, order):
    llm.sleep()
    llm.wake_up([order[0]])
    assert device.asleep == {order[1]}
    with pytest.raises(RequestError, match=f"without its {order[1]}:"):
        llm.embed(PROMPT)
    llm.wake_up([order[1]])
    llama.oracle.assert_matches(*generate(llm, llama.loras[:1], [9]))


def test_a_wake_that_finds_no_room_can_be_tried_again(llm, llama, device):
    llm.llm_engine.add_request("a", PROMPT, scored(), lora_request=llama.loras[0])
    llm.llm_engine.step()
    llm.sleep()
    device.has_room = False
    with pytest.raises(RequestError, match=r"stays asleep.*call wake_up again.*9 GiB"):
        llm.wake_up()
    assert llm.is_sleeping()
    device.has_room = True
    llm.wake_up()
    llama.oracle.assert_matches(run_out(llm.llm_engine)["a"])


@pytest.mark.parametrize("owner", [AdapterManager, Executor])
def test_a_sleep_that_fails_leaves_it_awake(llm, llama, owner):
    llm.llm_engine.add_request("a", PROMPT, scored(), lora_request=llama.loras[0])
    llm.llm_engine.core.scheduler.waiting.activate_lanes()  # so that its upload is under way
    no_room = mock.patch.object(owner, "sleep", side_effect=MemoryError)
    with no_room, pytest.raises(MemoryError):
        llm.sleep()
    assert not llm.is_sleeping()
    llama.oracle.assert_matches(run_out(llm.llm_engine)["a"])


def test_on_two_ranks(llama, ranks_on_threads):  # noqa: F811
    with LLM(llama.model, **SLEEPS | TWO) as llm:
        generate(llm, llama.loras[:1], [70])
        llm.sleep()
        llm.wake_up()
        llama.oracle.assert_matches(*generate(llm, llama.loras[:1], [70]))


def test_what_cannot_be_done_is_refused_by_name(llm, llama):
    for call, message in [
        (llama.engine().sleep, "enable_sleep_mode=True"),
        (lambda: llm.sleep(level=2), "level 2 is not supported"),
        (lambda: llm.sleep(mode="later"), "mode must be 'abort', 'wait' or 'keep'"),
        (lambda: llm.wake_up(["cuda_graphs"]), "tags may hold .* not 'cuda_graphs'"),
        (lambda: llm.wake_up("weights"), "tags must be a list"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()
    assert not llm.is_sleeping()


def test_the_prefix_cache_is_reset(llama):
    llm = llama.engine()
    llm.generate(PROMPT)
    assert llm.generate(PROMPT)[0].num_cached_tokens == 64
    assert llm.reset_prefix_cache() is True
    assert llm.generate(PROMPT)[0].num_cached_tokens == 0


# With asyncio.


class Reader:
    """Follows one request."""

    def __init__(self, engine, request_id, params=LONG, lora=None):
        self.num_tokens = 0
        self.task = asyncio.create_task(
            self.read(engine.generate(PROMPT, params, request_id, lora))
        )

    async def read(self, outputs):
        async for output in outputs:
            self.num_tokens = len(output.outputs[0].token_ids)
        return output

    async def started(self):
        await until(lambda: self.num_tokens)
        return self

    async def finish_reason(self):
        return (await self.task).outputs[0].finish_reason


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def stats(engine):
    return engine._loop.core.stats()  # noqa: SLF001


@pytest.fixture
def run(llama):
    def run(scenario):
        async def main():
            async with AsyncLLM(llama.model, **SLEEPS) as engine:
                return await asyncio.wait_for(scenario(engine), 60)

        return asyncio.run(main())

    return run


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_pause_sees_to_the_open_requests_and_holds_new_ones(run, mode, clear_cache):
    async def scenario(engine):
        early = await Reader(engine, "early").started()
        for _ in range(2):
            await engine.pause_generation(mode=mode, clear_cache=clear_cache)
            assert await engine.is_paused()
        await asyncio.sleep(0.02)
        before = early.num_tokens
        late = Reader(engine, "late", SEEDED)
        num_preempted = mode == "keep" and clear_cache
        await until(lambda: stats(engine).num_requests_waiting == 1 + num_preempted)
        await asyncio.sleep(0.1)
        assert (early.num_tokens, late.num_tokens) == (before, 0)
        assert early.task.done() == (mode != "keep")
        for _ in range(2):
            await engine.resume_generation()
            assert not await engine.is_paused()
        assert await early.finish_reason() == ("abort" if mode == "abort" else "length")
        first, second = await early.task, await late.task
        if mode != "keep":
            assert second.num_cached_tokens == (0 if clear_cache else 64)
        common = min(early.num_tokens, late.num_tokens)
        assert first.outputs[0].token_ids[:common] == second.outputs[0].token_ids[:common]

    run(scenario)


def test_a_pause_that_waits_takes_no_new_request_and_an_abort_cuts_it_short(run):
    async def scenario(engine):
        early = await Reader(engine, "early", dataclasses.replace(LONG, max_tokens=400)).started()
        waiting = asyncio.create_task(engine.pause_generation(wait_for_inflight_requests=True))
        await asyncio.sleep(0)
        late = Reader(engine, "late", SEEDED)
        await until(lambda: stats(engine).num_requests_waiting)
        assert not waiting.done()
        await engine.pause_generation(mode="abort")
        await waiting
        assert (await early.finish_reason(), late.num_tokens) == ("abort", 0)
        await engine.resume_generation()
        assert await late.finish_reason() == "length"

    run(scenario)


def test_a_request_to_a_sleeping_engine_waits_only_if_it_is_paused(run, llama):
    async def scenario(engine):
        await engine.sleep()
        with pytest.raises(RequestError, match="asleep"):
            await Reader(engine, "refused").task
        await engine.pause_generation()
        held = Reader(engine, "held", scored(), llama.loras[0])
        dropped = Reader(engine, "dropped")
        await until(lambda: stats(engine).num_requests_waiting == 2)
        await engine.abort("dropped")
        assert await dropped.finish_reason() == "abort"
        await engine.resume_generation()
        await asyncio.sleep(0.05)
        assert await engine.is_sleeping()
        assert stats(engine).num_requests_waiting == 1
        await engine.wake_up()
        return await held.task

    llama.oracle.assert_matches(run(scenario))


def test_closing_while_asleep_gives_every_request_its_last_output(run):
    async def scenario(engine):
        frozen = await Reader(engine, "frozen").started()
        await engine.pause_generation(mode="keep")
        await engine.sleep()
        held = Reader(engine, "held")
        await until(lambda: stats(engine).num_requests_waiting == 2)
        await engine.close()
        assert [await frozen.finish_reason(), await held.finish_reason()] == ["abort"] * 2
        with pytest.raises(RequestError, match="closed"):
            await engine.wake_up()

    run(scenario)
