"""Sleep on a GPU. These tests read the card's free memory, so run them with nothing beside them."""

import gc

import pytest
import torch

from compiled_lora import LLM, RequestError, SamplingParams
from compiled_lora.runner.memory import count_weight_bytes
from tests.models import generate, ours, scored
from tests.processes import run_python
from tests.test_gpu import BATCHES, SETTINGS, built  # noqa: F401
from tests.watching import watching_builds

pytestmark = pytest.mark.gpu

SLEEPY = SETTINGS | {"enable_sleep_mode": True, "dtype": "bfloat16", "kv_cache_memory_bytes": 2**34}
SLEEPY |= {"gpu_memory_utilization": 0.5}
PENALISED = SamplingParams(seed=1, repetition_penalty=1.2, logprobs=1)


def free_bytes():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def answers(llm, loras):
    runs = [
        generate(llm, loras, batch, each) for batch in BATCHES for each in (scored(), PENALISED)
    ]
    return [(o.outputs[0].token_ids, ours(o).tolist()) for run in runs for o in run]


def spoil_free_memory():
    """Leave NaN in what the engine may be given next, as a trainer would leave anything."""
    torch.full((free_bytes() * 9 // 10,), 0xFF, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("gpt_oss", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("qwen3_5_text", {"compile": False}),
    ],
)
def test_it_frees_the_memory_and_wakes_with_the_same_answers(built, family, settings):  # noqa: F811
    setup = built(family)
    torch.cuda.empty_cache()
    before = free_bytes()
    with LLM(setup.model, **SLEEPY | settings) as llm:
        for lora in filter(None, setup.loras):
            llm.llm_engine.add_lora(lora)
        llm.llm_engine.pin_lora(1)
        llm.llm_engine.core.executor.capture_remaining_graphs()
        expected = answers(llm, setup.loras)
        held = before - free_bytes()
        for _ in range(2):
            llm.sleep()
            assert before - free_bytes() < 0.05 * held
            spoil_free_memory()
            with watching_builds() as builds:
                llm.wake_up(["weights"])
                assert 0.05 * held > before - free_bytes() - weight_bytes(llm)
                llm.wake_up(["kv_cache"])
                assert answers(llm, setup.loras) == expected
            assert not builds
        llm.sleep()
    assert before - free_bytes() < 0.05 * held


def weight_bytes(llm):
    return count_weight_bytes(llm.llm_engine.core.executor.runner.decoder.model)


def test_a_wake_without_room_takes_nothing_and_can_be_tried_again(built):  # noqa: F811
    setup = built("qwen3")
    drafts = {"method": "draft_model", "model": setup.model, "num_speculative_tokens": 2}
    with LLM(setup.model, speculative_config=drafts | {"adaptive": False}, **SLEEPY) as llm:
        expected = answers(llm, setup.loras)
        llm.sleep()
        trainers = torch.empty(free_bytes() - 2**33, dtype=torch.uint8, device="cuda")
        left = free_bytes()
        with pytest.raises(RequestError, match=r"stays asleep.* GiB is free"):
            llm.wake_up()
        assert llm.is_sleeping()
        assert free_bytes() >= left
        del trainers  # which torch keeps for itself until it is asked
        llm.wake_up()
        assert answers(llm, setup.loras) == expected
        assert llm.speculation_stats[None].num_accepted_tokens > 0


def test_with_a_trainers_allocator_and_left_asleep_at_exit(built):  # noqa: F811
    program = f"""
import torch
from compiled_lora import LLM, SamplingParams
llm = LLM({str(built("qwen3").model)!r}, **{SLEEPY!r})
answer = lambda: llm.generate([5, 6, 7], SamplingParams(seed=1))[0].outputs[0].token_ids
expected = answer()
free = torch.cuda.mem_get_info()[0]
llm.sleep()
assert torch.cuda.mem_get_info()[0] - free > 2**34
llm.wake_up()
llm.generate([[5], [6]])  # which captures the other graphs
llm.sleep()
llm.wake_up()
assert answer() == expected
llm.sleep()
"""
    run_python("-c", program, PYTORCH_ALLOC_CONF="expandable_segments:True")
