"""One request's fault ends that request, and the others' answers are what they would have been."""

import contextlib
import dataclasses
import re
from unittest import mock

import pytest
import torch

from compiled_lora import LLM, LoRAMix, LoRARequest, SamplingParams
from compiled_lora.adapters.store.host_cache import HostCache
from compiled_lora.api.request import Request
from compiled_lora.engine import input_processor
from compiled_lora.engine.request_state import RequestState
from compiled_lora.runner.executor import Executor
from compiled_lora.scheduler.scheduler import Scheduler
from compiled_lora.scheduler.sequence import Sequence
from compiled_lora.speculation.ngram import NgramProposer
from tests.conftest import CPU
from tests.distributed.conftest import TWO, ranks_on_threads  # noqa: F401
from tests.models import VOCAB, edit_tensors, make_adapter, make_model, random_prompt, scored
from tools import scheduling

SEEDED = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=1, prompt_logprobs=1)
MARK = 1
"""The first token of the prompt that is at fault. No random prompt has it."""
MARKED = {"prompt_token_ids": [MARK, 5, 6, 5, 6]}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "adaptive": False}


def run_beside_others(llm, loras, prompt=MARKED, params=SEEDED, lora=None, fault=None):
    """The answers of one request, once those around it have been found unharmed."""
    prompts = [random_prompt(length, seed=length) for length in (3, 130, 9, 70, 5)]
    adapters = [loras[0], None, loras[1], loras[0], None]
    with fault or contextlib.nullcontext():
        outputs = llm.generate(
            [*prompts[:2], prompt, *prompts[2:]],
            [SEEDED, SEEDED, params, SEEDED, SEEDED, SEEDED],
            lora_request=[*adapters[:2], lora, *adapters[2:]],
        )
    own = outputs.pop(2)
    for found, alone in zip(
        outputs, llm.generate(prompts, SEEDED, lora_request=adapters), strict=True
    ):
        assert found.outputs[0].token_ids == alone.outputs[0].token_ids
        assert len(found.prompt_logprobs) == len(found.prompt_token_ids)
        expected = pytest.approx(alone.outputs[0].cumulative_logprob, abs=1e-3)
        assert found.outputs[0].cumulative_logprob == expected
    assert llm.llm_engine.core.stats().kv_cache_usage_perc == 0
    return own.outputs


def failing(owner, method, is_at_fault):
    """A patch that makes a method raise for the arguments that are at fault."""
    original = getattr(owner, method)

    def patched(*arguments):
        if is_at_fault(*arguments):
            raise ZeroDivisionError("the cause")
        return original(*arguments)

    return mock.patch.object(owner, method, patched)


def is_marked(request, *_):
    return request.prompt.token_ids[0] == MARK


def at_position(position):
    """Whether a step runs this position of the marked request, which alone has 7 logprobs."""
    return lambda _, plan: any(
        sample.params.logprobs == 7 and positions(plan)[sample.row] >= position
        for sample in plan.samples
    )


def positions(plan):
    return [c.first_position + index for c in plan.chunks for index in range(len(c.token_ids))]


def assert_failed(answers, activity, caplog):
    ends = {(answer.finish_reason, answer.stop_reason) for answer in answers}
    assert ends == {("error", f"{activity} failed with ZeroDivisionError")}
    assert "Traceback" in caplog.text
    assert "the cause" in caplog.text


@pytest.mark.parametrize(
    ("owner", "method", "is_at_fault", "activity"),
    [
        (
            RequestState,
            "read_token",
            lambda r, s: is_marked(r) and s is r.sequences[1],
            "detokenising",
        ),
        (RequestState, "output", is_marked, "building the output"),
        (Executor, "execute", at_position(0), "the engine's step"),
        (Executor, "execute", at_position(10), "the engine's step"),
        (NgramProposer, "look_up", lambda _, tokens, __: tokens[0] == MARK, "the engine's step"),
    ],
)
def test_a_fault_ends_all_of_one_requests_answers(
    llama, eager, caplog, owner, method, is_at_fault, activity
):
    llm = eager(max_num_seqs=5, speculative_config=NGRAM if owner is NgramProposer else None)
    params = dataclasses.replace(SEEDED, n=4, logprobs=7, presence_penalty=1)
    fault = failing(owner, method, is_at_fault)
    assert_failed(run_beside_others(llm, llama.loras, params=params, fault=fault), activity, caplog)


@pytest.mark.parametrize("is_at_once", [False, True])
def test_a_fetch_that_fails_ends_only_its_adapters_requests(llama, eager, is_at_once):
    llm, lora = eager(max_cpu_loras=1), llama.loras[2]
    for each in llama.loras[::-1]:
        llm.llm_engine.add_lora(each)
    core = llm.llm_engine.core
    lost = core.adapters.find(lora.lora_int_id)
    with failing(HostCache, "fetch" if is_at_once else "_read", lambda _, a, *__: a is lost):
        core.reset()  # the pool binds `fetch`
        answers = run_beside_others(llm, llama.loras, lora=lora)
    (answer,) = answers
    assert answer.finish_reason == "error"
    assert re.search("(fetching the adapter|reading it back) failed with Zero", answer.stop_reason)


@pytest.mark.parametrize("speculation", [None, NGRAM])
@pytest.mark.parametrize("method", ["bitmasks", "accept", "refusal"])
def test_a_grammar_that_fails_ends_its_request_without_the_token(eager, method, speculation):
    core = eager(max_num_seqs=4, speculative_config=speculation).llm_engine.core
    grammar = mock.Mock(**{"bitmasks.return_value": [b"\x20"], "accept.return_value": None})
    if method == "refusal":
        grammar.accept.side_effect = [None, None, "too deep"]
    else:
        works = getattr(grammar, method).return_value
        getattr(grammar, method).side_effect = [works, works, ZeroDivisionError()]
    (free,) = core.prepare([Request("free", MARKED, SEEDED)])
    with mock.patch.object(
        input_processor, "Sequence", lambda *a, **k: Sequence(*a, **k | {"grammar": grammar})
    ):
        (held,) = core.prepare([Request("held", MARKED, SEEDED)])
    core.submit([held, free])
    while not free.finished:
        core.step()
    (delta,) = held.take_deltas()
    reason = "too deep" if method == "refusal" else "the grammar failed with ZeroDivisionError"
    assert (delta.token_ids, delta.stop_reason) == ([5, 5], reason)
    assert delta.is_user_error == (method == "refusal")
    assert free.output().outputs[0].finish_reason == "length"


def test_a_request_whose_output_fails_midway_stops_running(eager):
    engine, ends = eager().llm_engine, {"bad": [], "good": []}
    engine.add_request("bad", MARKED, SEEDED)
    engine.add_request("good", random_prompt(3), SEEDED)
    with failing(RequestState, "output", is_marked), failing(RequestState, "flush_text", is_marked):
        while engine.has_unfinished_requests():
            for output in engine.step():
                ends[output.request_id].append(output.outputs[0].finish_reason)
    assert ends == {"bad": ["error"], "good": [None] * 11 + ["length"]}
    assert engine.core.stats().kv_cache_usage_perc == 0


def test_requests_that_fail_only_together_are_all_answered(llama, eager, caplog):
    fault = failing(Executor, "execute", lambda _, plan: len(plan.chunks) > 1)
    (answer,) = run_beside_others(eager(), llama.loras, fault=fault)
    assert answer.finish_reason == "length"
    assert 1 <= caplog.text.count("a step failed") <= 6


def test_a_stream_of_requests_that_fail_starves_no_other(eager):
    engine, ends = eager().llm_engine, {}
    engine.add_request("good", random_prompt(5), SEEDED)
    with failing(Executor, "execute", at_position(0)):
        for index in range(100):
            engine.add_request(str(index), MARKED, dataclasses.replace(SEEDED, logprobs=7))
            for output in engine.step() + engine.step():
                ends[output.request_id] = output.outputs[0].finish_reason
    assert ends["good"] == "length"


def test_generate_raises_a_fault_that_leaves_it_no_answer(eager):
    llm = eager()
    with failing(Executor, "execute", lambda *_: True), pytest.raises(ZeroDivisionError):
        llm.generate([MARKED] * 3, SEEDED)
    assert llm.generate(MARKED, SEEDED)[0].outputs[0].finish_reason == "length"


def test_a_fault_of_no_request_ends_them_all(eager):
    engine = eager().llm_engine
    engine.add_request("a", MARKED, SEEDED)
    with failing(Scheduler, "schedule", lambda _: True), pytest.raises(ZeroDivisionError):
        engine.step()
    assert [output.outputs[0].finish_reason for output in engine.step()] == ["error"]


def overflowing(model, folder, **settings):
    """An adapter whose weights are finite, and whose products are not."""
    make_adapter(model, folder, r=2, target_modules=["v_proj"], **settings)
    edit_tensors(folder, lambda tensors: {key: 1e25 * value for key, value in tensors.items()})
    return LoRARequest("hot", 9, folder)


@pytest.fixture(scope="module")
def hot(tiny, tmp_path_factory):
    return overflowing(tiny().model, tmp_path_factory.mktemp("hot"))


def assert_overflowed(answers, names="'hot'"):
    for answer in answers:
        assert (answer.finish_reason, answer.token_ids) == ("error", [])
        assert answer.stop_reason.endswith(f"NaN or infinity with adapter {names}")


@pytest.mark.parametrize(
    "params",
    [SamplingParams(temperature=0), SamplingParams(n=3, top_p=0.5, logit_bias={4: 1}), scored()],
    ids=["greedy", "sampled", "scored"],
)
def test_an_adapter_that_overflows_is_named(llama, eager, hot, params):
    prompt = random_prompt(150)
    assert_overflowed(run_beside_others(eager(max_num_seqs=4), llama.loras, prompt, params, hot))


@pytest.mark.parametrize("compile", [False, True])
def test_an_overflow_spares_the_row_before_it_in_bfloat16(tmp_path, compile):
    """The MLP's 80 features do not fill the last tile of a CPU with AMX."""
    model = make_model(tmp_path / "model", intermediate_size=80, num_hidden_layers=1)
    sound = make_adapter(model, tmp_path / "sound", r=2, target_modules=["down_proj"])
    adapters = [LoRARequest("sound", 1, sound), overflowing(model, tmp_path / "hot")]
    # The adapter with fewer rows comes first in the step.
    prompts = [random_prompt(length, seed=length) for length in (9, 28)]
    with LLM(model, dtype="bfloat16", compile=compile, **CPU) as llm:
        outputs = llm.generate(prompts, scored(), lora_request=adapters)
    assert [output.outputs[0].finish_reason for output in outputs] == ["length", "error"]


@pytest.mark.usefixtures("ranks_on_threads")
def test_a_mix_that_overflows_is_named_with_drafts_on_two_ranks(llama, hot):
    settings = TWO | {"compile": False, "max_num_seqs": 8, "speculative_config": NGRAM}
    with LLM(llama.model, **settings) as llm:
        answers = run_beside_others(llm, llama.loras, lora=LoRAMix([(hot, 1), (llama.loras[0], 1)]))
    assert_overflowed(answers, "'hot' + 'r8'")


@pytest.mark.parametrize("has_adapter", [False, True])
def test_an_overflow_is_the_users_error_only_with_an_adapter(llama, has_adapter):
    core = LLM(llama.model, compile=False, **CPU).llm_engine.core
    with torch.inference_mode():
        core.executor.runner.decoder.embedding_weight[7] = torch.inf
    params = SamplingParams(temperature=0, logit_bias={7: 100})
    (request,) = core.prepare(
        [Request("a", MARKED, params, llama.loras[0] if has_adapter else None)]
    )
    core.submit([request])
    while not request.finished:
        core.step()
    (delta,) = request.take_deltas()
    assert (delta.token_ids, delta.finish_reason, delta.is_user_error) == (
        [7],
        "error",
        has_adapter,
    )
    assert ("adapter 'r8'" if has_adapter else "base model") in delta.stop_reason


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_overflow_does_not_reach_those_that_share_its_prefix(llama, eager, tmp_path, is_aborted):
    activated = overflowing(llama.model, tmp_path, alora_invocation_tokens=[MARK])
    prefix = random_prompt(70)["prompt_token_ids"]
    llm, params = eager(), dataclasses.replace(scored(), prompt_logprobs=None)
    engine, outputs = llm.llm_engine, {}
    engine.add_request("hot", {"prompt_token_ids": [*prefix, MARK]}, params, lora_request=activated)
    engine.step()
    if is_aborted:
        engine.abort_request("hot")
    engine.add_request("base", {"prompt_token_ids": prefix}, params)
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    (later,) = llm.generate({"prompt_token_ids": prefix}, params)
    # Pages are withdrawn from the prefix cache once their overflow has been seen.
    assert (outputs["base"].num_cached_tokens, later.num_cached_tokens) == (64, 64 * is_aborted)
    for output in (outputs["base"], later):
        assert output.outputs[0].finish_reason == "length"
        llama.oracle.assert_matches(output)


def test_a_request_that_rules_out_every_token_says_so(llama):
    params = SamplingParams(min_tokens=1, stop_token_ids=range(VOCAB))
    (answer,) = run_beside_others(llama.engine(), llama.loras, params=params)
    assert (answer.finish_reason, answer.token_ids) == ("error", [])
    assert "no token can be drawn" in answer.stop_reason


def test_each_row_pays_for_its_own_logprobs(llama):
    counts = [-1, None, 1, 0, None, 5]
    params = [dataclasses.replace(scored(1), logprobs=c, prompt_logprobs=None) for c in counts]
    with mock.patch.object(torch, "topk", wraps=torch.topk) as topk:
        outputs = llama.engine().generate([random_prompt(3, seed) for seed in range(6)], params)
    work = [(len(logits), num_top) for (logits, num_top), _ in topk.call_args_list]
    assert work == [(1, VOCAB), (2, 5)]
    asked = [output for output in outputs if output.outputs[0].logprobs]
    assert [len(output.outputs[0].logprobs[0]) for output in asked] == [VOCAB, 1, 1, 5]
    for output in asked:
        llama.oracle.assert_matches(output)


def test_a_requests_answers_are_gone_through_once_and_not_in_every_step(tmp_path):
    with scheduling.engine_without_a_device(
        scheduling.workspace(tmp_path), scheduling.Case(0)
    ) as llm:
        core = llm.llm_engine.core
        params = SamplingParams(n=20 * 256, max_tokens=1)
        (request,) = core.prepare([Request("a", scheduling.PROMPT, params)])
        core.submit([request])
        request.sequences = mock.MagicMock(**{"__iter__.side_effect": request.sequences.__iter__})
        while not request.finished:
            core.step()
        assert request.sequences.__iter__.call_count == 1
