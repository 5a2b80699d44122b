"""One family of each kind on a GPU: with CUDA graphs, in float32 and in 16 bits."""

import dataclasses

import pytest
import torch

from compiled_lora.runner import startup
from tests.images.test_families import assert_a_mixed_batch_matches
from tests.images.vision import CHATS, VisionOracle, ask, photo, unscored, user
from tests.models import ours, scored
from tests.watching import watching_builds

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "compile": True, "max_num_seqs": 16, "gpu_memory_utilization": 0.2}


@pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llava"]
)
def test_float32(vision, family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    setup = vision(family)
    with setup.engine(dtype="float32", **GPU) as llm:
        llm.llm_engine.core.executor.capture_remaining_graphs()
        with watching_builds() as late_builds:
            assert_a_mixed_batch_matches(setup, llm)
        assert not late_builds


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_bfloat16_is_within_twice_pefts_error(vision, family):
    setup = vision(family)
    exact = VisionOracle(setup.whole, setup.processor, device="cuda")
    rounded = VisionOracle(setup.whole, setup.processor, torch.bfloat16, "cuda")
    loras = [lora for lora in (*setup.loras, None) for _ in CHATS]
    with setup.engine(dtype="bfloat16", **GPU) as llm:
        outputs = ask(llm, CHATS * 3, loras)
    runs = list(zip(CHATS * 3, outputs, loras, strict=True))
    truth, pefts = (torch.cat([o.expected(*run) for run in runs]) for o in (exact, rounded))
    assert (torch.cat(list(map(ours, outputs))) - truth).norm() <= 2 * (pefts - truth).norm()


def test_a_request_with_images_has_the_same_bits_in_any_batch(vision):
    setup = vision("gemma3")
    lora = setup.loras[0]
    with setup.engine(dtype="bfloat16", batch_invariant=True, **GPU) as llm:
        (alone,) = ask(llm, CHATS[0], lora, unscored(8))
        for count in (1, 3, 7):
            if count > 1:
                llm.reset_prefix_cache()
            others = [[user("x" * 11 * i, photo(i))] for i in range(count)]
            *_, among = ask(llm, [*others, CHATS[0]], lora, unscored(8))
            assert torch.equal(ours(among), ours(alone))


def test_the_tower_is_in_the_memory_plan_and_sleeps(vision, monkeypatch):
    def plan_memory(*arguments, plan_memory=startup.plan_memory):
        image_bytes.append(arguments[-1])
        return plan_memory(*arguments)

    image_bytes = []
    monkeypatch.setattr(startup, "plan_memory", plan_memory)
    setup = vision("qwen3_vl")
    chats = [[user(photo(seed, 999, 999))] for seed in range(8)]
    params = dataclasses.replace(scored(), prompt_logprobs=None)
    with setup.engine(dtype="bfloat16", enable_sleep_mode=True, **GPU) as llm:
        ask(llm, [[user("x" * 200)]] * 8, setup.loras[0], params)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        first = ask(llm, chats, setup.loras[0], params)
        assert 0 < torch.cuda.max_memory_allocated() - before <= image_bytes[0]
        llm.sleep()
        llm.wake_up()
        for old, new in zip(first, ask(llm, chats, setup.loras[0], params), strict=True):
            assert torch.equal(ours(old), ours(new))
