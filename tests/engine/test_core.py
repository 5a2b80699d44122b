"""`EngineCore` by itself, and the last events of `llm_engine`."""

from unittest import mock

import pytest

from compiled_lora import RequestError, SamplingParams
from compiled_lora.api.request import Request
from compiled_lora.engine.loop import EngineLoop
from compiled_lora.engine.request_state import RequestState
from compiled_lora.scheduler.scheduler import Scheduler
from tests.models import VOCAB, random_prompt, scored

LONG = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)


def host_bytes(core):
    core.free_unused()
    return core.stats().lora_host_bytes


def test_prepare_submit_step_and_abort(llama, eager):
    core = eager().llm_engine.core
    kept, dropped = core.prepare(
        [
            Request("a", random_prompt(9), scored(), llama.loras[0]),
            Request("b", random_prompt(4), LONG),
        ]
    )
    core.submit([kept, dropped])
    assert [core.step(), set(core.step())] == [[], {kept, dropped}]
    core.abort([dropped, dropped])
    while not kept.finished:
        assert core.step() == [kept]
    core.abort([kept])
    llama.oracle.assert_matches(kept.output())
    assert [r.output().outputs[0].finish_reason for r in (kept, dropped)] == ["length", "abort"]
    assert core.stats().kv_cache_usage_perc == core.stats().num_requests_running == 0


def test_a_prepared_request_holds_its_adapter_until_it_is_discarded(llama, eager):
    core = eager().llm_engine.core
    prepared = core.prepare([Request("a", random_prompt(3), LONG, llama.loras[0])])
    assert core.adapters.remove(1)
    assert host_bytes(core) > 0
    for _ in range(2):
        core.discard(prepared)
        assert host_bytes(core) == 0


def test_a_batch_with_a_bad_request_holds_nothing(llama, eager):
    core, lora = eager().llm_engine.core, llama.loras[0]
    prompts = [random_prompt(3), {"prompt_token_ids": [VOCAB]}]
    with pytest.raises(RequestError, match="outside the vocabulary"):
        core.prepare([Request("a", prompt, LONG, lora) for prompt in prompts])
    assert core.adapters.remove(1)
    assert host_bytes(core) == 0


@pytest.mark.parametrize("fault", ["execute", "read_token"])
def test_after_an_interrupted_step_every_request_has_a_last_output(llama, eager, fault):
    llm = eager(max_num_seqs=2)
    engine = llm.llm_engine
    engine.add_lora(llama.loras[1])
    engine.pin_lora(2)
    for name in ("running", "also running", "waiting"):
        engine.add_request(name, random_prompt(70), LONG, lora_request=llama.loras[0])
    for _ in range(4):
        engine.step()
    assert engine.core.stats().lora_loads_total == 2
    owner = engine.core.executor if fault == "execute" else RequestState
    with (
        mock.patch.object(owner, fault, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.step()
    outputs = engine.step()
    assert [output.request_id for output in outputs] == ["running", "also running", "waiting"]
    for output in outputs:
        assert (output.finished, output.outputs[0].finish_reason) == (True, "error")
        assert output.outputs[0].stop_reason.endswith("failed with KeyboardInterrupt")
    assert not engine.has_unfinished_requests()
    assert engine.core.stats().lora_loads_total == 3  # the pinned one is loaded anew
    assert engine.remove_lora(1)
    assert engine.core.adapters.pool.used == engine.core.adapters.find(2).size
    llama.oracle.assert_matches(
        *llm.generate(random_prompt(70), scored(), lora_request=llama.loras[1])
    )


@pytest.mark.parametrize(("owner", "method"), [(EngineLoop, "submit"), (Scheduler, "add")])
def test_an_interrupt_while_a_batch_is_queued_holds_nothing(llama, eager, owner, method):
    llm = eager()
    prompts, lora = [random_prompt(3)] * 4, llama.loras[0]
    with (
        mock.patch.object(owner, method, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.generate(prompts, LONG, lora_request=lora)
    assert llm.llm_engine.remove_lora(1)
    assert host_bytes(llm.llm_engine.core) == 0
    llama.oracle.assert_matches(*llm.generate(prompts[0], scored(), lora_request=lora))


def test_a_closed_engine_says_so_to_whoever_still_holds_it(eager):
    with eager() as llm:
        engine = llm.llm_engine
        engine.add_request("a", random_prompt(3), LONG)
    assert not engine.has_unfinished_requests()
    engine.abort_request("a")
    for call in (engine.step, engine.list_loras, lambda: engine.add_request("b", "", LONG)):
        with pytest.raises(RequestError, match="closed"):
            call()
