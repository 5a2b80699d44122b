"""`logprobs_mode="processed_logprobs"`, against transformers' processors on PEFT's logits."""

import pytest
import torch
import transformers

from compiled_lora import LLM, SamplingParams
from compiled_lora.ops.invariance import batch_invariant
from compiled_lora.sampling.sampler import Sampler
from tests.conftest import CPU
from tests.devices import DEVICES
from tests.models import VOCAB, generate, scored

ALL = {"max_tokens": 6, "ignore_eos": True, "logprobs": -1, "seed": 1}
PARAMS = [
    SamplingParams(temperature=0.7, **ALL),
    SamplingParams(temperature=1.4, top_k=30, top_p=0.8, repetition_penalty=1.3, **ALL),
    SamplingParams(min_p=0.6, **ALL),
    SamplingParams(temperature=0, repetition_penalty=1.5, **ALL),
    SamplingParams(top_k=5, logit_bias={7: 2.0}, **ALL),
    SamplingParams(temperature=500, top_k=9, **ALL),  # which is drawn in float64
]


def processed(logits, params, token_ids):
    scores = logits[None].clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    steps = [transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))]
    if not params.is_greedy:
        steps += [
            transformers.TemperatureLogitsWarper(float(params.temperature)),
            transformers.MinPLogitsWarper(params.min_p),
            transformers.TopKLogitsWarper(params.top_k or VOCAB),
            transformers.TopPLogitsWarper(params.top_p),
        ]
    for step in steps:
        scores = step(torch.tensor([token_ids]), scores)
    return scores[0].log_softmax(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("params", [PARAMS[:4], PARAMS], ids=["fit for a graph", "all"])
def test_they_are_of_the_distribution_that_is_drawn_from(llama, device, params):
    settings = CPU | {"device": device, "compile": device == "cuda", "dtype": "float32"}
    settings |= {"kv_cache_memory_bytes": 2**24, "max_loras": 4, "max_lora_rank": 64}
    with LLM(llama.model, logprobs_mode="processed_logprobs", **settings) as llm:
        outputs = generate(llm, llama.loras, [20] * len(params), params)
    for output, own in zip(outputs, params, strict=True):
        prompt, answer = output.prompt_token_ids, output.outputs[0]
        with llama.oracle.adapted(output.lora_request) as model, torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + answer.token_ids])).logits[0]
        for at, (token, found) in enumerate(zip(answer.token_ids, answer.logprobs, strict=True)):
            expected = processed(logits[len(prompt) + at - 1], own, prompt + answer.token_ids[:at])
            actual = torch.tensor([found[each].logprob for each in range(VOCAB)])
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
            assert found[token].rank == (actual > actual[token]).sum() + 1
        pairs = zip(answer.token_ids, answer.logprobs, strict=True)
        assert answer.cumulative_logprob == pytest.approx(sum(p[t].logprob for t, p in pairs))


def test_a_prompts_stay_raw(llama, eager):
    params = SamplingParams(temperature=0.3, top_k=2, max_tokens=1, prompt_logprobs=5)
    with eager(logprobs_mode="processed_logprobs") as llm:
        (output,) = generate(llm, llama.loras, [20], params)
    (raw,) = generate(llama.engine(), llama.loras, [20], scored())
    assert output.prompt_logprobs == raw.prompt_logprobs


@pytest.mark.parametrize("device", DEVICES)
def test_with_batch_invariance_the_lowest_ids_win_ties_among_the_likeliest(device):
    logits = torch.tensor([-1, 0, 2, -torch.inf, 0, 2, -1, 2] * 500, device=device).bfloat16()
    sampler = Sampler(len(logits), 0, torch.zeros(1, dtype=torch.int64, device=device))
    token_ids = torch.zeros(40, dtype=torch.int64, device=device)
    with batch_invariant():
        pending = sampler.score(logits.repeat(40, 1), token_ids, num_top=3400)
    torch.empty(1, device=device).cpu()  # waits for the copies
    expected = logits.sort(descending=True, stable=True).indices[:3400].tolist()
    assert [each.top_token_ids for each in pending.read_logprobs().values()] == [expected] * 40
