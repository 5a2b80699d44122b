"""A request's answers compute its prompt once, and are what they would be as separate requests."""

import dataclasses

import pytest

from compiled_lora import LLM, SamplingParams
from compiled_lora.runner.executor import Executor
from tests.conftest import CPU
from tests.distributed.conftest import ranks_on_threads  # noqa: F401
from tests.models import random_prompt
from tests.watching import spying_on

PARAMS = SamplingParams(n=3, seed=1, max_tokens=4, ignore_eos=True, logprobs=1)
LENGTHS = [1, 64, 150]
"""Decoded; a whole page; and two chunks that end within a page."""


def check_forks(llm, lora):
    prompts = [random_prompt(length, seed=length) for length in LENGTHS]
    params = [PARAMS, PARAMS, dataclasses.replace(PARAMS, prompt_logprobs=0, presence_penalty=2)]
    with spying_on(Executor, "execute") as execute:
        outputs = llm.generate(prompts, params, lora_request=lora, use_tqdm=False)
    chunks = [chunk for (_, plan), _ in execute.call_args_list for chunk in plan.chunks]
    assert sum(len(chunk.token_ids) for chunk in chunks) == sum(LENGTHS) + 9 * 3
    assert len(outputs[2].prompt_logprobs) == LENGTHS[2]
    assert llm.llm_engine.core.stats().kv_cache_usage_perc == 0

    separate = [dataclasses.replace(own, n=1, seed=1 + i) for own in params for i in range(3)]
    repeated = [prompt for prompt in prompts for _ in range(3)]
    alone = llm.generate(repeated, separate, lora_request=lora, use_tqdm=False)
    forked = [answer for output in outputs for answer in output.outputs]
    for answer, (expected,) in zip(forked, (output.outputs for output in alone), strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.usefixtures("ranks_on_threads")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"enable_prefix_caching": True}),
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("llama", {"tensor_parallel_size": 2}),
        ("gemma4_text-e2b", {}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_a_prompt_is_computed_once(tiny, family, settings):
    setup = tiny(family)
    with LLM(
        setup.model, compile=False, **CPU | {"enable_prefix_caching": False} | settings
    ) as llm:
        check_forks(llm, setup.loras[0])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_on_a_gpu(tiny, family):
    settings = CPU | {"device": "cuda", "dtype": "float32", "enable_prefix_caching": False}
    settings |= {"max_num_seqs": 16, "kv_cache_memory_bytes": 2**25}
    with LLM(tiny(family).model, max_loras=2, max_lora_rank=16, **settings) as llm:
        check_forks(llm, tiny(family).loras[0])
