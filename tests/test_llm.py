"""The engine's behaviour towards its caller."""

import subprocess
import sys

import pytest

from compiled_lora import (
    LLM,
    AdapterError,
    ConfigError,
    LoRAMix,
    LoRARequest,
    RequestError,
    SamplingParams,
)
from tests.models import VOCAB, random_prompt, scored

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def tokens(llm, prompt, params=GREEDY, lora=None):
    return llm.generate(prompt, params, lora_request=lora, use_tqdm=False)[0].outputs[0].token_ids


def test_steps_give_growing_outputs_and_aborts_end_them(llama):
    llm, prompt = llama.engine(), random_prompt(5)
    expected, engine = tokens(llm, prompt, lora=llama.loras[0]), llm.llm_engine
    engine.add_request("kept", prompt, GREEDY, lora_request=llama.loras[0])
    engine.add_request("dropped", prompt, SamplingParams(n=2, ignore_eos=True))
    with pytest.raises(RequestError, match="already running"):
        engine.add_request("kept", prompt, GREEDY)
    with pytest.raises(RequestError, match="must end before"):
        llm.generate(prompt)
    seen = []
    while engine.has_unfinished_requests():
        seen += engine.step()
        if len(seen) == 4:
            engine.abort_request("dropped")
    kept = [output for output in seen if output.request_id == "kept"]
    assert [output.outputs[0].token_ids for output in kept] == [expected[:n] for n in range(1, 9)]
    assert [output.finished for output in kept] == [False] * 7 + [True]
    assert len(seen) - len(kept) == 2


def test_lengths_and_stop_tokens(llama, eager):
    llm, prompt = eager(max_model_len=20), random_prompt(15)
    (output,) = llm.generate(
        prompt, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    )
    answer = output.outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (5, "length")
    stop = answer.token_ids[2]
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, stop_token_ids=[stop]))
    assert output.outputs[0].token_ids == answer.token_ids[: answer.token_ids.index(stop) + 1]
    assert (output.outputs[0].finish_reason, output.outputs[0].stop_reason) == ("stop", stop)


@pytest.mark.parametrize(
    ("settings", "length"), [({}, 1), ({"min_tokens": 3}, 4), ({"ignore_eos": True}, 16)]
)
def test_end_of_sequence(llama, settings, length):
    answer = tokens(
        llama.engine(), random_prompt(3), SamplingParams(logit_bias={2: 99}, **settings)
    )
    assert (len(answer), answer[-1]) == (length, 2)


def test_a_seed_fixes_the_answers_whatever_else_runs(llama, eager):
    params = SamplingParams(n=3, seed=7, ignore_eos=True, presence_penalty=1)
    prompt = random_prompt(70)
    (alone,) = llama.engine().generate(prompt, params)
    _, crowded = eager(max_num_seqs=2).generate(
        [random_prompt(9), prompt], [SamplingParams(), params]
    )
    answers = [answer.token_ids for answer in alone.outputs]
    assert answers == [answer.token_ids for answer in crowded.outputs]
    assert [answer.index for answer in alone.outputs] == [0, 1, 2]
    assert len(set(map(tuple, answers))) == 3


def test_the_engines_seed_governs_unseeded_requests(eager):
    params = SamplingParams(ignore_eos=True)
    first, second, other = (tokens(eager(seed=s), random_prompt(3), params) for s in (1, 1, 2))
    assert first == second != other


def test_penalties_see_the_token_that_is_still_on_the_device(llama):
    favoured = {"temperature": 0, "max_tokens": 3, "logit_bias": {7: 300, 8: 200, 9: 100}}
    prompt = {"prompt_token_ids": [3]}
    assert tokens(llama.engine(), prompt, SamplingParams(**favoured)) == [7, 7, 7]
    penalised = SamplingParams(repetition_penalty=100, **favoured)
    assert tokens(llama.engine(), prompt, penalised) == [7, 8, 9]


def test_logprobs_give_ranks_and_the_chosen_token(llama):
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias={9: 99}, logprobs=2)
    prompt = random_prompt(4)
    few, every = llama.engine().generate([prompt] * 2, [params, scored(1, top=-1)])
    table = llama.oracle.logprobs(prompt["prompt_token_ids"])[-1]
    order = table.argsort(descending=True).tolist()
    (entries,) = few.outputs[0].logprobs
    assert {token: entry.rank for token, entry in entries.items()} == {
        token: order.index(token) + 1 for token in (9, *order[:2])
    }
    assert few.outputs[0].cumulative_logprob == pytest.approx(table[9].item(), abs=1e-4)
    assert few.prompt_logprobs is None
    assert [entry and len(entry) for entry in every.prompt_logprobs] == [None, *[VOCAB] * 3]


def test_a_prefix_is_reused_only_under_the_same_adapters_and_scales(llama, eager):
    llm, prompt, lora = eager(), random_prompt(150), llama.loras[0]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=3)
    same = LoRARequest("copy", 99, lora.lora_path)
    choices = [lora, None, LoRAMix([(lora, 0.5)]), llama.loras[1], same, None]
    outputs = [llm.generate(prompt, params, lora_request=choice)[0] for choice in choices]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 0, 128, 128]
    llama.oracle.assert_matches(outputs[4])
    outputs = eager(enable_prefix_caching=False).generate([prompt] * 2, params)
    assert [output.num_cached_tokens for output in outputs] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": b"hi"}, "not b'hi'"),
        ({"prompts": {"prompt_token_ids": []}}, "empty"),
        ({"prompts": {"prompt_token_ids": [VOCAB]}}, "outside the vocabulary"),
        ({"prompts": {"prompt_token_ids": [-1]}}, "outside the vocabulary"),
        ({"prompts": {"prompt_token_ids": [1.5]}}, "integer token ids"),
        ({"prompts": [random_prompt(3), random_prompt(512)]}, "max_model_len"),
        (
            {"prompts": {"prompt_token_ids": [1], "multi_modal_data": {"audio": 1}}},
            "multi_modal_data",
        ),
        ({"prompts": [[1, 2.5]]}, "integer token ids"),
        ({"prompts": None}, "prompt_token_ids"),
        ({"prompts": "text"}, "skip_tokenizer_init"),
        ({"sampling_params": SamplingParams(stop="x")}, "skip_tokenizer_init"),
        ({"sampling_params": SamplingParams(logit_bias={VOCAB: 1})}, "logit_bias"),
        ({"sampling_params": SamplingParams(stop_token_ids=[VOCAB])}, "stop_token_ids"),
        ({"sampling_params": SamplingParams(logprobs=VOCAB + 1)}, "logprobs"),
        ({"sampling_params": [GREEDY] * 2}, "2 entries for 1 prompt$"),
        ({"sampling_params": {"temperature": 0}}, "must be SamplingParams"),
        ({"lora_request": "adapters/sql"}, "must be a LoRARequest"),
        ({"lora_request": LoRARequest("gone", 50, "/no/such/folder")}, "no folder"),
    ],
)
def test_a_bad_request_is_refused_and_the_engine_goes_on(llama, arguments, message):
    llm, prompt = llama.engine(), random_prompt(4)
    before = tokens(llm, prompt)
    with pytest.raises(AdapterError if "folder" in message else RequestError, match=message):
        llm.generate(**{"prompts": prompt} | arguments)
    assert tokens(llm, prompt) == before


def test_an_interrupted_step_leaves_no_unwritten_page_to_be_reused(llama, eager, monkeypatch):
    llm, prompt = eager(), random_prompt(90)

    def interrupt(plan):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm.llm_engine.core.executor.runner, "execute_model", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt, GREEDY, lora_request=llama.loras[0])
    params = SamplingParams(temperature=0, logprobs=2)
    llama.oracle.assert_matches(*llm.generate(prompt, params, lora_request=llama.loras[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "awq"}, "is not quantised"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"compile": True, "enforce_eager": True}, "contradicts"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_loras": "2"}, "max_loras"),
        ({"enable_lora": "no"}, "enable_lora"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"max_model_len": 513}, "512 positions"),
        ({"kv_cache_memory_bytes": 200_000, "max_model_len": 512}, "holds 192 tokens"),
        ({"compile": True, "disabled_passes": ["fuse"]}, "no pass is named 'fuse'"),
        ({"enable_lora": False, "max_loras": 2}, "max_loras has no meaning"),
        ({"skip_tokenizer_init": False}, "tokenizer"),
    ],
)
def test_a_bad_setting_is_named(eager, settings, message):
    with pytest.raises(ConfigError, match=message):
        eager(**settings)


def test_adapters_are_refused_when_they_cannot_fit(llama, eager):
    small, large = llama.loras[:2]
    for llm, lora, message in (
        (eager(enable_lora=False), small, "enable_lora"),
        (eager(max_loras=1, max_lora_rank=8), large, "raise max_loras or max_lora_rank"),
        (eager(max_loras=1), LoRAMix([(small, 1), (large, 1)]), "mixes 2 adapters"),
    ):
        with pytest.raises(AdapterError, match=message):
            llm.generate(random_prompt(3), lora_request=lora)


def test_dummy_weights_need_only_a_config(llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama.model / "config.json").read_bytes())
    settings = {"compile": False, "skip_tokenizer_init": True}
    with pytest.raises(ConfigError, match="cannot load the model"):
        LLM(tmp_path, **settings)
    answers = [
        tokens(LLM(tmp_path, load_format="dummy", seed=seed, **settings), random_prompt(5))
        for seed in (0, 0, 1)
    ]
    assert answers[0] == answers[1] != answers[2]


def test_a_closed_llm_says_so(eager):
    with eager() as llm:
        pass
    llm.close()
    with pytest.raises(RequestError, match="closed"):
        llm.generate(random_prompt(3))


def test_importing_the_package_leaves_torch_out():
    check = "import sys, compiled_lora.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
