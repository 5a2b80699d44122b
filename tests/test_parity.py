"""PEFT's numbers, through the public interface."""

import dataclasses
import itertools

import pytest
import torch

from compiled_lora import LLM, LoRAMix
from compiled_lora.compiler.program import Program
from compiled_lora.model.decoder import Decoder
from tests.conftest import CPU
from tests.models import Oracle, generate, ours, scored
from tests.watching import spying_on, watching_builds

everywhere = pytest.mark.parametrize(
    ("family", "compile"), list(itertools.product(("llama", "qwen2", "qwen3"), (False, True)))
)


@everywhere
def test_mixed_ranks_across_chunk_and_page_boundaries(tiny, family, compile):
    setup = tiny(family)
    loras = [*setup.loras, None] * 2
    outputs = generate(setup.engine(compile), loras, [150, 2, 63, 64, 65, 1, 230, 99, 100, 101])
    assert [output.lora_request for output in outputs] == loras
    for output in outputs:
        setup.oracle.assert_matches(output)


@everywhere
def test_one_token_alone(tiny, family, compile):
    setup = tiny(family)
    for lora in (None, setup.loras[1]):
        setup.oracle.assert_matches(*generate(setup.engine(compile), [lora], [1]))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_after_preemption(llama, eager, compile, prefix_caching):
    page_bytes = 2 * 64 * 3 * 32 * 4
    settings = {"kv_cache_memory_bytes": 6 * page_bytes, "max_model_len": 200}
    llm = eager(compile=compile, enable_prefix_caching=prefix_caching, **settings)
    outputs = generate(llm, [*llama.loras, None], [60, 50, 62, 40, 30], scored(max_tokens=80))
    assert llm.llm_engine.core.scheduler.num_preemptions > 0
    for output in outputs:
        assert len(output.outputs[0].token_ids) == 80
        llama.oracle.assert_matches(output)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_at_most_twice_as_much_as_peft(llama, eager, dtype):
    rounded = Oracle(llama.model, dtype)
    for output in generate(eager(dtype=dtype), [*llama.loras, None], [120] * 5):
        truth = llama.oracle.for_output(output, output.lora_request)
        pefts = rounded.for_output(output, output.lora_request)
        assert 0 < (ours(output) - truth).norm() <= 2 * (pefts - truth).norm()


def test_more_adapters_than_the_pool_holds(llama, eager):
    llm = eager(max_loras=2, max_lora_rank=32)
    for output in generate(llm, llama.loras * 3, range(5, 17)):
        llama.oracle.assert_matches(output)


def test_a_mix_sums_scaled_deltas(llama):
    first, second = llama.loras[:2]
    (output,) = generate(llama.engine(True), [LoRAMix([(first, 0.5), (second, -1.5)])], [20])
    with llama.oracle.adapted(first) as model:
        model.load_adapter(second.lora_path, "second")
        model.add_weighted_adapter(["default", "second"], [0.5, -1.5], "mix", "cat")
        model.set_adapter("mix")
        expected = llama.oracle.for_output(output, model)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


def fusions(llm):
    return {name: count for name, count in llm.compile_stats.fusions.items() if count}


def test_compiled_once_and_fused_whatever_adapters_come(llama):
    llm = llama.engine(True)
    with watching_builds() as builds, spying_on(Decoder, "body") as uncompiled:
        for loras in ([*llama.loras, None], [None], [LoRAMix([(llama.loras[1], 2.0)])]):
            generate(llm, loras, [1, 3, 170, 3, 3])
    assert builds == []
    assert not uncompiled.called
    stats = llm.compile_stats
    # Before, between and after the layers' attention; and the head.
    assert stats.pieces_compiled + stats.pieces_loaded == 4
    assert fusions(llm) == {"fuse_expand": 3 + 7 + 4 + 1, "merge_linears": 4, "fuse_swiglu": 2}


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"disabled_passes": ["fuse_expand"]}, {"merge_linears": 4}),
        ({"disabled_passes": ["merge_linears"]}, {"fuse_expand": 15}),
        ({"enable_lora": False}, {"merge_linears": 4, "fuse_swiglu": 2}),
    ],
)
def test_each_pass_can_be_left_out(tiny, settings, expected):
    setup = tiny("qwen2")
    llm = LLM(setup.model, **CPU, **settings)
    assert fusions(llm) == expected
    loras = [None] * 5 if "enable_lora" in settings else [*setup.loras, None]
    for output in generate(llm, loras, [30, 1, 8, 9, 10]):
        setup.oracle.assert_matches(output)


def test_a_large_step_ends_its_last_layer_with_only_the_samples_rows(llama, eager):
    llm = eager(compile=True, max_num_batched_tokens=2100, enable_prefix_caching=False)
    loras, lengths = [*llama.loras, None], [3, *range(230, 240)]
    for params in (dataclasses.replace(scored(), prompt_logprobs=None), scored()):
        with spying_on(Program, "__call__") as runs:
            outputs = generate(llm, loras, lengths, params)
        selects_rows = any(isinstance(call.args[-1], torch.Tensor) for call in runs.call_args_list)
        assert selects_rows == (params.prompt_logprobs is None)
        for output in outputs:
            llama.oracle.assert_matches(output)
