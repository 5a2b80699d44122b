"""What a state that cannot be rewound makes hard: reuse, several answers, drafts and memory."""

import contextlib
import dataclasses
import logging
from unittest import mock

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from compiled_lora import LLM, ConfigError, SamplingParams
from compiled_lora.kv_cache.storage import state_slot_bytes
from tests.conftest import CPU
from tests.models import generate, load_base, make_model, random_prompt

ONE_OF_EACH_MIXER = ["qwen3_5_text", "nemotron_h", "lfm2"]


def greedy(max_tokens):
    """Without prompt log-probabilities, which would pass the prefix cache by."""
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=3)


def start(setup, **settings):
    return LLM(setup.model, compile=False, **CPU | settings)


def answer(setup, llm, token_ids, max_tokens=3):
    prompt, lora = {"prompt_token_ids": token_ids}, setup.loras[0]
    (output,) = llm.generate(prompt, greedy(max_tokens), lora_request=lora, use_tqdm=False)
    setup.oracle.assert_matches(output)
    return output


@pytest.mark.parametrize("family", ONE_OF_EACH_MIXER)
def test_an_agents_prompts_resume_from_snapshots(tiny, family):
    setup = tiny(family)
    llm, prompt = start(setup), random_prompt(190)["prompt_token_ids"]
    first = answer(setup, llm, prompt, max_tokens=6)
    next_turn = [*prompt, *first.outputs[0].token_ids, 5, 6]
    later = [answer(setup, llm, tokens) for tokens in (prompt, next_turn, [*prompt[:70], 5])]
    assert [output.num_cached_tokens for output in (first, *later)] == [0, 128, 192, 64]
    assert llm.llm_engine.core.stats().kv_cache_usage_perc == 0


def test_the_answers_of_one_request_share_its_prompt(tiny):
    setup = tiny("qwen3_5_text")
    llm = start(setup, max_num_batched_tokens=500)
    params = SamplingParams(n=3, seed=1, max_tokens=5, ignore_eos=True, logprobs=3)
    prompt = random_prompt(140)
    with spying_on_rows(llm) as rows:
        (output,) = llm.generate(prompt, params, lora_request=setup.loras[0], use_tqdm=False)
    assert sum(rows) == 140 + 3 * 4
    assert len({tuple(each.token_ids) for each in output.outputs}) == 3
    for each in output.outputs:
        setup.oracle.assert_matches(dataclasses.replace(output, outputs=[each]))


@contextlib.contextmanager
def spying_on_rows(llm):
    """Yields a list that will hold the length of each chunk that ran."""
    executor, rows = llm.llm_engine.core.executor, []
    with mock.patch.object(executor, "execute", wraps=executor.execute) as execute:
        yield rows
    rows += [len(c.token_ids) for call in execute.call_args_list for c in call.args[0].chunks]


@pytest.mark.parametrize(
    ("family", "draft"),
    [
        ("qwen3_5_text", "ngram"),
        ("qwen3_5_text", "itself"),
        ("nemotron_h", "itself"),
        ("gemma4_text-e2b", "itself"),
        ("llama", "lfm2"),
    ],
)
def test_a_rejected_draft_leaves_no_trace(tiny, family, draft):
    setup = tiny(family)
    config = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    if draft != "ngram":
        config = {
            "method": "draft_model",
            "model": tiny(family if draft == "itself" else draft).model,
        }
    config |= {"num_speculative_tokens": 3, "adaptive": False}
    llm = start(setup, speculative_config=config, max_num_seqs=8)
    outputs = generate(llm, [setup.loras[0], None], [120, 59, 250], greedy(14))
    for output in outputs:
        setup.oracle.assert_matches(output)
    assert llm.speculation_stats[setup.loras[0].lora_name].rate < 1
    if draft == "itself":  # so the draft's own state must be exact too
        assert llm.speculation_stats[None].rate == 1
    tokens = outputs[0].prompt_token_ids + outputs[0].outputs[0].token_ids
    assert answer(setup, llm, tokens).num_cached_tokens == 128


def test_state_slots_come_out_of_the_kv_cache_and_bound_the_batch(tiny, caplog):
    setup = tiny("qwen3_5_text")
    decoder = setup.engine().llm_engine.core.executor.runner.decoder
    slot = state_slot_bytes(decoder.spec.kv_cache)
    assert slot == 2 * 4 * (3 * 160 + 4 * 24 * 16)
    with caplog.at_level(logging.WARNING):
        llm = start(setup, kv_cache_memory_bytes=6 * slot, max_model_len=64)
    assert "holds the recurrent state of 2 requests" in caplog.text
    cache = llm.llm_engine.core.executor.runner.decoder.kv_cache.values()
    assert sum(t.nbytes for c in cache for t in (*c.states, *c.tensors.values())) <= 6 * slot
    for output in generate(llm, setup.loras, [9, 20, 1, 30, 5]):
        setup.oracle.assert_matches(output)
    with pytest.raises(ConfigError, match="holds 0 tokens"):
        start(setup, kv_cache_memory_bytes=slot)


def test_a_users_own_model_is_left_as_it_was(tmp_path):
    own = load_base(make_model(tmp_path, "qwen3_5_text"))
    tokens = torch.tensor([random_prompt(9)["prompt_token_ids"]])
    functions, before = dict(vars(modeling_qwen3_5)), own(tokens).logits
    generate(LLM(tmp_path, compile=False, **CPU), [None], [9])
    assert vars(modeling_qwen3_5) == functions
    assert torch.equal(own(tokens).logits, before)
    before.sum().backward()
