"""`batch_invariant=True`, through the whole engine."""

import dataclasses
import random

import pytest
import torch

from compiled_lora import LLM, ConfigError, LoRAMix, SamplingParams
from compiled_lora.runner import startup
from tests.conftest import CPU
from tests.models import generate, make_model, random_prompt, scored
from tests.test_gpu import BATCHES, SETTINGS, assert_within_twice_pefts_error, built  # noqa: F401
from tests.watching import watching_builds

INVARIANT = SETTINGS | {"batch_invariant": True, "dtype": "bfloat16", "max_num_seqs": 210}
SAMPLED = SamplingParams(
    temperature=0.9, top_p=0.95, seed=3, max_tokens=12, ignore_eos=True, logprobs=8
)
PROMPT = random_prompt(700, seed=1)


def bits(output):
    """All that must not change. Python's floats hold every bit of a float32."""
    answer = output.outputs[0]
    return repr((answer.token_ids, answer.logprobs))


def in_random_batch(llm, loras, probes, seed):
    """The probes' outputs, from among up to 200 other requests of every sort."""
    rng = random.Random(seed)
    others = [
        (
            random_prompt(rng.choice([1, 2, 9, 40, 130, 400]), seed=rng.randrange(2**30)),
            SamplingParams(
                temperature=rng.choice([0, 1]),
                max_tokens=rng.randint(1, 16),
                logprobs=rng.choice([None, None, 2, 20]),
                logit_bias={5: 1.0} if rng.random() < 0.02 else None,
            ),
            rng.choice(loras),
        )
        for _ in range(rng.choice([0, 1, 3, 7, 12, 25, 50, 100, 200]))
    ]
    batch = [*others, *(probe for probe in probes if rng.random() < 0.7 or probe is probes[0])]
    rng.shuffle(batch)
    prompts, params, adapters = map(list, zip(*batch, strict=True))
    outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    by_request = dict(zip(map(id, batch), outputs, strict=True))
    return {index: by_request[id(p)] for index, p in enumerate(probes) if id(p) in by_request}


def distinct_results(llm, loras, seeds, probes=None):
    """For each adapter, and for the base model, the results that one request gets."""
    probes = probes or [(PROMPT, SAMPLED, lora) for lora in loras]
    results = [set() for _ in probes]
    for seed in seeds:
        for index, output in in_random_batch(llm, loras, probes, seed).items():
            results[index].add(bits(output))
    return results


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings", "num_batches"),
    [
        ("llama", {}, 200),
        ("llama", {"quantization": "fp8"}, 200),
        ("qwen3_moe", {}, 200),
        ("qwen3_moe", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, 200),
        ("qwen3", {"dtype": "float16", "quantization": "bitsandbytes"}, 40),
        ("gpt_oss", {}, 40),
        ("gemma4_text-e2b", {}, 40),
        ("deepseek_v3", {}, 40),
    ],
)
def test_one_request_gives_one_result_in_random_batches(built, family, settings, num_batches):  # noqa: F811
    setup = built(family)
    with LLM(setup.model, **INVARIANT | settings) as llm:
        llm.llm_engine.core.executor.capture_remaining_graphs()
        with watching_builds() as late_builds:
            results = distinct_results(llm, setup.loras, range(num_batches))
        assert not late_builds
        outputs = [o for batch in BATCHES for o in generate(llm, setup.loras, batch, scored(6))]
    assert [len(own) for own in results] == [1] * len(setup.loras)
    assert len(set.union(*results)) == len(setup.loras), "an adapter has no effect"
    if "quantization" not in settings:
        assert_within_twice_pefts_error(setup, outputs, torch.bfloat16)


@pytest.mark.gpu
def test_without_it_the_same_batches_give_several_results(built):  # noqa: F811
    setup = built("qwen3")
    with LLM(setup.model, **INVARIANT | {"batch_invariant": False}) as llm:
        assert min(map(len, distinct_results(llm, setup.loras, range(20)))) > 1


@pytest.mark.gpu
def test_chunks_prefix_hits_preemption_and_drafts_change_no_bit(built):  # noqa: F811
    setup = built("qwen3")
    mix = LoRAMix([(setup.loras[0], 0.5), (setup.loras[1], -1.0)])
    greedy = dataclasses.replace(SAMPLED, temperature=0, max_tokens=80)
    probes = [(PROMPT, params, lora) for params in (SAMPLED, greedy) for lora in (mix, None)]
    drafts = {"method": "draft_model", "model": setup.model, "num_speculative_tokens": 3}

    def results(seeds=range(6), **settings):
        with LLM(setup.model, **INVARIANT | settings) as llm:
            found = distinct_results(llm, setup.loras[:2], seeds, probes)
            (again,) = llm.generate(PROMPT, SAMPLED, use_tqdm=False)
            return found, again, llm.llm_engine.core.stats(), llm.speculation_stats

    expected, *_ = results()
    assert [len(own) for own in expected] == [1] * len(probes)
    assert results(max_num_batched_tokens=97)[0] == expected
    cached, again, *_ = results(enable_prefix_caching=True)
    assert (cached, again.num_cached_tokens) == (expected, 640)
    preempted, _, stats, _ = results(kv_cache_memory_bytes=20 * 2**20, max_model_len=1000)
    assert preempted == expected
    assert stats.num_preemptions_total > 0
    drafted, *_, acceptance = results(speculative_config=drafts | {"adaptive": False})
    assert drafted == expected
    assert acceptance[None].num_accepted_tokens > 0


@pytest.mark.gpu
def test_scoring_an_answer_gives_the_bits_that_drawing_it_gave(built):  # noqa: F811
    setup = built("qwen3")
    with LLM(setup.model, **INVARIANT) as llm:
        for lora in setup.loras:
            (drawn,) = llm.generate(PROMPT, SAMPLED, lora_request=lora, use_tqdm=False)
            answer = drawn.outputs[0]
            whole = drawn.prompt_token_ids + answer.token_ids
            (again,) = llm.generate(whole, scored(1, top=8), lora_request=lora, use_tqdm=False)
            assert again.prompt_logprobs[-len(answer.token_ids) :] == answer.logprobs


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "NVIDIA's GPUs"),
        ({"compile": False}, "without compile"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
    ],
)
def test_it_is_refused_where_it_cannot_hold(llama, settings, cause):
    with pytest.raises(ConfigError, match=f"batch_invariant cannot hold: .*{cause}"):
        LLM(llama.model, batch_invariant=True, **CPU, **settings)


def test_vllms_variable_asks_for_it_too(eager, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ConfigError, match="batch_invariant cannot hold"):
        eager()
    eager(batch_invariant=False).close()


@pytest.fixture
def on_any_device(monkeypatch):
    """Lets the CPU trace and run an invariant model, although its own GEMMs are not."""
    monkeypatch.setattr(startup, "check_invariant_device", lambda _: None)
    return CPU | {"batch_invariant": True}


def test_recurrent_layers_are_refused(tmp_path, on_any_device):
    with pytest.raises(ConfigError, match="batch_invariant cannot hold: recurrent layers"):
        LLM(make_model(tmp_path, "lfm2"), **on_any_device)


@pytest.mark.long
def test_every_linear_is_ours_and_is_still_fused(tiny, on_any_device):
    setup = tiny("qwen3_moe")
    with LLM(setup.model, **on_any_device) as llm:
        for output in generate(llm, [*setup.loras, None], [9, 130, 1, 20], scored()):
            setup.oracle.assert_matches(output)
        assert llm.compile_stats.fusions == setup.engine(compile=True).compile_stats.fusions


def test_a_product_that_is_left_to_the_library_is_refused(llama, on_any_device, monkeypatch):
    monkeypatch.setattr("compiled_lora.model.decoder.kernel_linear", torch.nn.functional.linear)
    with pytest.raises(ConfigError, match=r"batch_invariant cannot hold: .* calls aten\.mm"):
        LLM(llama.model, enable_lora=False, **on_any_device)
