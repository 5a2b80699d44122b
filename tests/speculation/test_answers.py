"""Speculation changes no answer."""

import collections
import dataclasses

import pytest
import torch

from compiled_lora import LLM, LoRAMix, SamplingParams, StructuredOutputsParams
from compiled_lora.kv_cache.storage import page_bytes
from compiled_lora.sampling.sampler import Sampler
from compiled_lora.speculation.ngram import NgramProposer
from compiled_lora.speculation.proposer import Draft
from tests.models import VOCAB, generate, random_prompt, scored
from tests.server.conftest import text_model  # noqa: F401
from tests.speculation.conftest import METHODS, SETTINGS, greedy

GPU = pytest.mark.gpu


def answers(outputs):
    fields = ("token_ids", "text", "finish_reason", "stop_reason")
    return [[getattr(answer, name) for name in fields] for o in outputs for answer in o.outputs]


def accepted(llm):
    return sum(counts.num_accepted_tokens for counts in llm.speculation_stats.values())


@pytest.mark.parametrize(
    ("method", "device", "compile"),
    [
        *((method, "cpu", False) for method in METHODS),
        ("eagle3", "cpu", True),
        *(pytest.param(method, "cuda", True, marks=GPU) for method in METHODS),
        pytest.param("eagle3", "cuda", False, marks=GPU),
    ],
)
def test_base_and_adapters_alone_and_together(setup, method, device, compile):
    batches = [([None], [4]), (setup.loras[1:2], [4]), ([None, *setup.loras], [4, 1, 70, 150] * 3)]
    batches[2][1].sort()
    with setup.start(method, device=device, compile=compile) as llm:
        for loras, lengths in batches:
            before, outputs = accepted(llm), generate(llm, loras, lengths, scored(40))
            assert accepted(llm) > before
            assert answers(outputs) == answers(generate(setup.plain, loras, lengths, scored(40)))
            for output in outputs[:4]:
                setup.oracle.assert_matches(output)
        assert llm.speculation_stats.keys() == {None, *(lora.lora_name for lora in setup.loras)}
        assert (llm.compile_stats.graphs_captured > 0) == (compile and device == "cuda")
    if compile:
        with setup.start(method, device=device, compile=True, max_num_seqs=7) as warm:
            assert (warm.compile_stats.traces, warm.compile_stats.pieces_compiled) == (0, 0)
            assert warm.compile_stats.pieces_loaded > 0


@pytest.mark.parametrize("method", METHODS)
def test_sampling_penalties_and_stops(setup, method):
    drawn = {"seed": 3, "max_tokens": 30, "temperature": 0.05}
    stop = generate(setup.plain, [None], [5], greedy())[0].outputs[0].token_ids[6]
    params = [
        SamplingParams(temperature=0, stop_token_ids=[stop]),
        SamplingParams(n=3, top_k=5, top_p=0.9, **drawn),
        SamplingParams(min_p=0.1, frequency_penalty=0.02, presence_penalty=0.02, **drawn),
        SamplingParams(temperature=0, min_tokens=6, logit_bias={2: 99}),
        greedy(30, repetition_penalty=1.05),
        *(greedy(count) for count in range(1, 7)),
    ]
    loras = [None, setup.loras[0], None, LoRAMix([(lora, 0.5) for lora in setup.loras[:2]])]
    llm = setup.start(method)
    found, expected = (generate(e, loras, [5] * len(params), params) for e in (llm, setup.plain))
    assert answers(found) == answers(expected)
    assert accepted(llm) > 0


@pytest.mark.parametrize("method", METHODS)
def test_preemption_and_later_hits_in_the_prefix_cache(setup, method):
    decoder = setup.plain.llm_engine.core.executor.runner.decoder
    page = page_bytes(decoder.page_layout, decoder.dtype)
    llm = setup.start(method, kv_cache_memory_bytes=(16 if method == "draft_model" else 10) * page)
    lengths, loras = [50, 60, 110, 63, 40], [None, setup.loras[0]]
    first, expected = (generate(e, loras, lengths, greedy(45)) for e in (llm, setup.plain))
    assert answers(first) == answers(expected)
    assert llm.llm_engine.core.scheduler.num_preemptions > 0
    # A rejected draft left in a page would now be read as part of a prompt.
    for output in first[::-1]:
        prompt = {"prompt_token_ids": output.prompt_token_ids + output.outputs[0].token_ids}
        params, lora = greedy(8, logprobs=1), output.lora_request
        first.append(llm.generate(prompt, params, lora_request=lora, use_tqdm=False)[0])
        setup.oracle.assert_matches(first[-1])
    assert any(output.num_cached_tokens for output in first[5:])
    assert llm.llm_engine.core.stats().kv_cache_usage_perc == 0
    if method == "draft_model":  # the base model drafts for itself, so its cache must be exact
        assert llm.speculation_stats[None].rate == 1 > llm.speculation_stats["r8"].rate


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_fork_drafts_as_its_parent_does(setup, method):
    """With top_k=1 the answers are alike, and so must their drafts be."""
    rates = []
    for n in (1, 3):
        llm = setup.start(method)
        generate(llm, [None], [5, 70], SamplingParams(n, top_k=1, max_tokens=12, ignore_eos=True))
        rates.append(accepted(llm) / n)
    assert rates[0] == rates[1] > 0


def test_stop_strings_and_schemas(text_model):  # noqa: F811
    settings = SETTINGS | {"skip_tokenizer_init": False}
    config = {"method": "draft_model", "model": text_model, "num_speculative_tokens": 4}
    plain = LLM(text_model, **settings)
    llm = LLM(text_model, speculative_config=config | {"adaptive": False}, **settings)
    text = plain.generate("hello", greedy(40), use_tqdm=False)[0].outputs[0].text
    stops = [greedy(40, stop=text[at : at + 2]) for at in range(3, 20)]
    found, expected = (e.generate(["hello"] * 17, stops, use_tqdm=False) for e in (llm, plain))
    assert answers(found) == answers(expected)
    assert {output.outputs[0].finish_reason for output in found} == {"stop"}

    def with_schema(engine):
        schema = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 3}
        held = {"seed": 1, "max_tokens": 60, "structured_outputs": StructuredOutputsParams(schema)}
        each = [SamplingParams(temperature=t, **held) for t in (0, 0, 0.3, 1)]
        return engine.generate([f"p{i}" for i in range(4)], each, use_tqdm=False)

    before = accepted(llm)
    assert answers(with_schema(llm)) == answers(with_schema(plain))
    assert accepted(llm) > before


@pytest.mark.parametrize("is_biased", [False, True])
def test_samples_follow_the_models_distribution(setup, monkeypatch, is_biased):
    """The second and third tokens, which follow drafts. A bias towards the draft must show."""
    tokens, count, prompt = [10, 11, 12], 1500, random_prompt(5)
    propose = lambda _, contexts: [Draft(tokens[: c.num_drafts], 0) for c in contexts]  # noqa: E731
    monkeypatch.setattr(NgramProposer, "propose", propose)
    if is_biased:
        sample = Sampler.sample

        def lenient(self, logits, samples, *rest):
            return sample(
                self, logits, [s._replace(uniform=s.uniform**1.3) for s in samples], *rest
            )

        monkeypatch.setattr(Sampler, "sample", lenient)
    llm = setup.start("ngram", max_num_seqs=128, max_num_batched_tokens=1024)
    params = SamplingParams(count, seed=0, max_tokens=4, logit_bias=dict.fromkeys(tokens, 50))
    params = dataclasses.replace(params, temperature=0.7)
    (output,) = llm.generate(prompt, params, lora_request=setup.loras[0], use_tqdm=False)
    assert 0.1 < llm.speculation_stats["r8"].rate < 0.9

    triples = torch.cartesian_prod(*[torch.arange(3)] * 3)
    texts = torch.cat([torch.tensor([prompt["prompt_token_ids"]] * 27), triples + 10], 1)
    with setup.oracle.adapted(setup.loras[0]) as model, torch.no_grad():
        chances = (model(input_ids=texts).logits[:, -4:-1, tokens] / 0.7).softmax(-1)
    expected = count * chances.gather(2, triples[..., None]).prod(1).view(3, 9).sum(0)
    seen = collections.Counter(tuple(answer.token_ids[1:3]) for answer in output.outputs)
    observed = torch.tensor([seen[a, b] for a in tokens for b in tokens])
    # Chi-squared with 8 degrees of freedom exceeds 26.1 once in a thousand.
    assert (((observed - expected) ** 2 / expected).sum() > 26.1) == is_biased


def test_a_draft_with_a_shorter_context_stops_there(setup, tmp_path):
    short = setup.head.save(tmp_path / "short", max_position_embeddings=12)
    llm = setup.start("eagle3", {"model": short})
    found, expected = (generate(e, [None], [10, 30], greedy()) for e in (llm, setup.plain))
    assert answers(found) == answers(expected)
    assert llm.speculation_stats[None].num_draft_tokens == 1


def test_an_adapters_own_tokens_reach_no_draft_model(setup):
    params, lora = greedy(logit_bias={VOCAB + 3: 0.4}), setup.loras[2]
    prompt = {"prompt_token_ids": [5, VOCAB + 8, 7]}
    found, expected = (
        llm.generate(prompt, params, lora_request=lora, use_tqdm=False)
        for llm in (setup.start("draft_model"), setup.plain)
    )
    assert answers(found) == answers(expected)
