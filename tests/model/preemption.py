"""Runs a model with so few pages that its requests preempt each other."""

from unittest import mock

from compiled_lora import LLM
from compiled_lora.runner import memory
from tests.conftest import CPU
from tests.models import generate, scored


def assert_matches_after_preemption(model, lora, oracle):
    with mock.patch.object(memory, "_divide_kv_cache", room_for_three_pages):
        llm = LLM(model, compile=False, max_model_len=192, **CPU)
    for output in generate(llm, [lora], [62, 126, 60], scored(6)):
        oracle.assert_matches(output)
    assert llm.llm_engine.core.scheduler.num_preemptions > 0


def room_for_three_pages(config, decoders, limits, kv_bytes):
    return 3 * len(limits.windows), 6 if decoders[0].has_state else 0
