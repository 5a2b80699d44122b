"""Seeded answers against the oracle's logits, with penalties counted from the answers' text."""

import random
from unittest import mock

import pytest
import torch

from compiled_lora import SamplingParams
from compiled_lora.engine.constraints import Constraints
from compiled_lora.kv_cache.storage import page_bytes
from compiled_lora.runner import warmup
from compiled_lora.runner.executor import Executor
from compiled_lora.sampling.sampler import Sampler
from tests.distributed.conftest import ranks_on_threads  # noqa: F401
from tests.models import VOCAB, generate, make_requests
from tests.speculation.test_graph_steps import Rerunning
from tests.watching import spying_on

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": -0.6, "presence_penalty": 0.4}
LONG = {"max_tokens": 24, "ignore_eos": True}
PARAMS = [
    SamplingParams(n=3, seed=1, temperature=0.7, top_k=4, **PENALTIES, **LONG),
    SamplingParams(temperature=0, frequency_penalty=-0.3, **LONG),
    SamplingParams(seed=5, top_k=9, logprobs=2, **LONG),
    SamplingParams(seed=7, temperature=0.3, top_k=3, repetition_penalty=0.7, **LONG),
]
LENGTHS = [50, 60, 3, 110]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False, "prompt_lookup_min": 1}


def expected_token(logits, params, prompt, answer, uniform):
    scores = logits.double()
    for token in {*prompt, *answer}:
        scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token in {*answer}:
        scores[token] -= params.frequency_penalty * answer.count(token) + params.presence_penalty
    if params.is_greedy:
        return scores.argmax()
    scores[scores < scores.topk(params.top_k).values[-1]] = -torch.inf
    return ((scores / params.temperature).softmax(0).cumsum(0) <= uniform).sum()


def assert_drawn_as_specified(oracle, outputs, params=PARAMS):
    for output, own in zip(outputs, params, strict=True):
        prompt = list(output.prompt_token_ids)
        texts = torch.tensor([prompt + answer.token_ids for answer in output.outputs])
        with oracle.adapted(output.lora_request) as model, torch.no_grad():
            logits = model(input_ids=texts).logits[:, len(prompt) - 1 : -1]
        for answer, rows in zip(output.outputs, logits, strict=True):
            rng, tokens = random.Random((own.seed or 0) + answer.index), answer.token_ids
            assert len(tokens) == own.max_tokens
            assert tokens == [
                expected_token(row, own, prompt, tokens[:at], rng.random())
                for at, row in enumerate(rows)
            ]


def with_graphs(llm):
    runner = llm.llm_engine.core.executor.runner
    runner.capture_graphs(
        Rerunning(), warmup.dummy_plan(runner, 1, 1, has_lora=False), llm.compile_stats
    )
    return llm


@pytest.mark.parametrize("speculation", [None, NGRAM], ids=["plain", "drafts"])
def test_decodes_are_drawn_in_their_graphs(llama, eager, speculation):
    llm = with_graphs(eager(compile=True, max_num_seqs=8, speculative_config=speculation))
    with spying_on(Sampler, "sample") as after_the_graph:
        outputs = generate(llm, [None, llama.loras[0]], LENGTHS, PARAMS)
    assert after_the_graph.call_count <= 4  # the steps that have prompts
    assert_drawn_as_specified(llama.oracle, outputs)
    llama.oracle.assert_matches(outputs[2])
    assert any(each.num_accepted_tokens for each in llm.speculation_stats.values()) == bool(
        speculation
    )


def test_counts_are_rebuilt_after_preemption_and_after_a_failed_step(llama, eager):
    decoder = llama.engine().llm_engine.core.executor.runner.decoder
    llm = eager(kv_cache_memory_bytes=7 * page_bytes(decoder.page_layout, decoder.dtype))
    execute, faults = Executor.execute, iter([False] * 9 + [True])

    def failing_once(self, plan):
        launched = execute(self, plan)
        if next(faults, False):
            raise MemoryError
        return launched

    with mock.patch.object(Executor, "execute", failing_once):
        outputs = generate(llm, [None], LENGTHS, PARAMS)
    assert next(faults, None) is None
    assert llm.llm_engine.core.scheduler.num_preemptions > 0
    assert_drawn_as_specified(llama.oracle, outputs)


def test_an_adapters_own_tokens_are_counted(llama, eager, tmp_path):
    adapters = {"wide": {"r": 2, "target_modules": ["q_proj"], "vocab": VOCAB + 200}}
    (wide,) = make_requests(llama.model, tmp_path, adapters)
    llm = with_graphs(eager(compile=True, max_num_seqs=8))
    for loras in ([wide, None], [None]):
        outputs = generate(llm, loras, LENGTHS, PARAMS)
        assert_drawn_as_specified(llama.oracle, outputs)
        tokens = [token for answer in outputs[0].outputs for token in answer.token_ids]
        assert (max(tokens) >= VOCAB + 16) == (wide in loras)


def test_a_prompt_reaches_the_counts_once(eager):
    with spying_on(Executor, "execute") as execute:
        generate(eager(), [None], [50], PARAMS[1])
    updates = [each for (_, plan), _ in execute.call_args_list for each in plan.count_updates]
    assert [(len(u.prompt_token_ids), len(u.output_token_ids)) for u in updates] == [(50, 0)]


class Rising:
    """A grammar under which each token's last three bits count on from those of the one before."""

    def __init__(self):
        self.last = 0

    def bitmasks(self, draft_token_ids=()):
        return [bytes([1 << (self.last + 1) % 8]) * VOCAB]

    def accept(self, token_id):
        self.last = token_id


@pytest.mark.usefixtures("ranks_on_threads")
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_grammar_and_penalties_gain_a_token_on_every_step(llama, eager, num_ranks):
    params = [SamplingParams(seed=1, top_k=4, **PENALTIES, **LONG), PARAMS[3]]
    grammars = mock.patch.object(Constraints, "for_answers", side_effect=[[Rising()], [None]])
    with (
        eager(tensor_parallel_size=num_ranks) as llm,
        grammars,
        spying_on(Executor, "execute_model") as steps,
    ):
        constrained, free = generate(llm, [None], [5, 7], params)
    assert [token % 8 for token in constrained.outputs[0].token_ids] == [*range(1, 8), 0] * 3
    assert [len(plan.samples) for (_, plan), _ in steps.call_args_list] == [2] * 24
    assert_drawn_as_specified(llama.oracle, [free], params[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [None, NGRAM], ids=["plain", "drafts"])
def test_on_a_gpu(llama, eager, speculation):
    settings = {"device": "cuda", "dtype": "float32", "compile": True, "max_num_seqs": 8}
    settings |= {"kv_cache_memory_bytes": 2**25, "max_loras": 2, "max_lora_rank": 16}
    with eager(speculative_config=speculation, **settings) as llm:
        outputs = generate(llm, [None, llama.loras[0]], LENGTHS, PARAMS)
    assert_drawn_as_specified(llama.oracle, outputs)
