"""Features crossed at random: each request has PEFT's numbers, and the answer that it gets alone.

docs/combinations.md has the outcome, and the commands for the longer runs.
"""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch

from compiled_lora import LLM
from compiled_lora.errors import UserError
from compiled_lora.runner import memory
from tests.combinations import bases, cases
from tests.combinations.traffic import MAX_MODEL_LEN, Traffic
from tests.distributed.conftest import ranks_on_threads  # noqa: F401 (a fixture)
from tests.models import ours, reported

TOLERANCE = 2e-3
QUICK = [cases.draw(seed) for seed in range(16)]
LONG = [cases.draw(seed, compiled=0.03, published=0.15, invariant=0.02) for seed in range(16, 208)]
ON_A_GPU = [
    cases.draw(seed, "cuda", compiled=0.6, published=0.1, invariant=0.25) for seed in range(48)
]


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def marked(mark, drawn):
    return [pytest.param(case, marks=mark) for case in drawn]


@pytest.mark.usefixtures("ranks_on_threads")
@pytest.mark.parametrize(
    "case",
    [
        *marked(pytest.mark.long, QUICK),
        *marked(pytest.mark.slow, LONG),
        *marked(pytest.mark.gpu, ON_A_GPU),
    ],
    ids=str,
)
def test_a_combination_is_right_or_refused(case, tmp_path, request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if case.kind == "published":
        model = request.getfixturevalue("published")(case.family).folder
    else:
        model = bases.make_base(case, tmp_path / "model")
    plain = plain_settings(case)
    exact = bases.Reference(case, model)
    crossed = plain | {
        "compile": case.is_compiled,
        "tensor_parallel_size": case.num_ranks,
        "speculative_config": bases.speculative_config(case, model, exact.base, tmp_path),
        "enable_prefix_caching": case.caches_prefixes,
        "enable_sleep_mode": True,
        "max_num_batched_tokens": 100,
        "max_loras": 3,
    }
    if words := cases.refusal(case):
        with pytest.raises(UserError, match=words):
            LLM(model, **crossed)
        return

    with start(model, crossed, case.is_short_of_pages) as llm:
        traffic = Traffic(case, llm, exact, bases.adapter_kinds(case, exact.base), tmp_path)
        traffic.run()
        if case.is_short_of_pages:
            assert llm.llm_engine.core.stats().num_preemptions_total
        if case.speculation:
            assert any(counts.num_drafts for counts in llm.speculation_stats.values())
    requests, together = zip(*traffic.ended, strict=True)
    with LLM(model, **plain) as llm:
        alone = [
            llm.generate(each.prompt, each.params, lora_request=each.saved, use_tqdm=False)[0]
            for each in requests
        ]
        rounded = case.is_rounded and bases.Reference(case, model, llm)

    for sent, *outputs in zip(requests, together, alone, strict=True):
        lengths = [len(answer.token_ids) for output in outputs for answer in output.outputs]
        assert lengths == [sent.params.max_tokens] * 2 * sent.params.n
        if case.is_batch_invariant or not rounded:
            assert_same(*outputs, tolerance=0 if case.is_batch_invariant else TOLERANCE)
    found = torch.cat([ours(each) for output in together for each in one_by_one(output)])
    truth = expected(exact, requests, together)
    if rounded:
        assert (found - truth).norm() <= 2 * (expected(rounded, requests, together) - truth).norm()
    else:
        torch.testing.assert_close(found, truth, atol=TOLERANCE, rtol=0)


def plain_settings(case):
    """Those that shape the numbers, and none of the features that must not."""
    return {
        "device": case.device,
        "dtype": case.dtype,
        "quantization": case.quantization,
        "kv_cache_dtype": case.kv_cache_dtype,
        "batch_invariant": case.is_batch_invariant,
        "compile": case.is_batch_invariant,
        "skip_tokenizer_init": case.kind != "images",
        "enable_prefix_caching": False,
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": 6,
        "max_num_batched_tokens": MAX_MODEL_LEN,
        "kv_cache_memory_bytes": 2**25,
        "max_loras": 4,
        "max_lora_rank": 32,
    }


def start(model, settings, is_short_of_pages):
    def room_for_one_request(config, decoders, limits, kv_bytes, divide=memory._divide_kv_cache):  # noqa: SLF001
        _, num_state_slots = divide(config, decoders, limits, kv_bytes)
        return limits.paging.pages_needed(MAX_MODEL_LEN), num_state_slots

    if not is_short_of_pages:
        return LLM(model, **settings)
    with mock.patch.object(memory, "_divide_kv_cache", room_for_one_request):
        return LLM(model, **settings)


def one_by_one(output):
    return [dataclasses.replace(output, outputs=[answer]) for answer in output.outputs]


def expected(reference, requests, outputs):
    """PEFT's value for each log-probability that the outputs report."""
    return torch.cat(
        [
            reference.expected(sent.chat, each, sent.saved)
            if sent.chat
            else reference.for_output(each, sent.saved)
            for sent, output in zip(requests, outputs, strict=True)
            for each in one_by_one(output)
        ]
    )


def assert_same(first, second, tolerance):
    """The same tokens, each with the same log-probability."""
    for pair in zip(one_by_one(first), one_by_one(second), strict=True):
        tokens = [each.prompt_token_ids + each.outputs[0].token_ids for each in pair]
        assert tokens[0] == tokens[1]
        chosen = [
            [logprob for row, token, logprob in reported(each) if token == tokens[0][row + 1]]
            for each in pair
        ]
        assert chosen[0] == pytest.approx(chosen[1], abs=tolerance, rel=0)


def test_the_quick_form_has_every_pair():
    for pair in itertools.combinations(("kind", "weights", "speculation"), 2):
        assert len({tuple(getattr(case, name) for name in pair) for case in QUICK}) == 16
    assert not any(map(cases.refusal, QUICK))
