"""The whole engine on a GPU, at the widths of real models."""

import dataclasses
import gc
import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from compiled_lora import LLM, SamplingParams
from compiled_lora.adapters.store import pinned_memory
from tests.models import (
    Oracle,
    adapters_for,
    generate,
    make_model,
    make_requests,
    ours,
    reported,
    scored,
)
from tests.processes import finish, spawn
from tests.watching import spying_on, watching_builds

pytestmark = pytest.mark.gpu

COMMON = {"num_hidden_layers": 3, "head_dim": 128, "num_key_value_heads": 8}
COMMON |= {"vocab_size": 8192, "max_position_embeddings": 4096, "initializer_range": 0.02}
NARROW = {"hidden_size": 1024, "intermediate_size": 2048}
NARROW |= {"num_attention_heads": 8, "num_key_value_heads": 2}
WIDTHS = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "qwen3": {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16},
    "qwen3_moe": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32}
    | {"num_experts": 32, "num_experts_per_tok": 8, "num_hidden_layers": 2},
    "gpt_oss": {"hidden_size": 720, "intermediate_size": 720, "num_attention_heads": 16}
    | {"head_dim": 64, "num_local_experts": 8, "sliding_window": 128, "num_hidden_layers": 2},
    "qwen3_5_text": NARROW
    | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron_h": NARROW
    | {"num_hidden_layers": 4, "mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 128},
    "lfm2": NARROW,
    "gemma4_text-e2b": NARROW
    | {"num_hidden_layers": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 128}
    | {"vocab_size_per_layer_input": 8192, "hidden_size_per_layer_input": 64},
    "deepseek_v3": NARROW
    | {"num_hidden_layers": 2, "num_key_value_heads": 8, "head_dim": 64, "qk_rope_head_dim": 64}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "kv_lora_rank": 512},
}
SETTINGS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 2500,
    "max_num_seqs": 40,
    "kv_cache_memory_bytes": 2**29,
    "max_loras": 8,
    "max_lora_rank": 32,
    "gpu_memory_utilization": 0.2,
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    families = {}

    def build(family):
        if family not in families:
            folder = tmp_path_factory.mktemp(family)
            model = make_model(folder / "model", family, "cuda", **COMMON | WIDTHS[family])
            loras = make_requests(model, folder, adapters_for(family), strength=0.01, device="cuda")
            families[family] = SimpleNamespace(model=model, loras=[*loras, None])
        return families[family]

    return build


# One token; a piecewise graph; a step too large for a graph, with a prompt split across two.
BATCHES = [[1], [5, 130, 1, 64, 33], [700, 900, 300, 1100, 2]]


@pytest.mark.parametrize(
    ("family", "dtype", "compile"),
    [
        ("llama", "bfloat16", True),
        ("qwen3", "float16", True),
        ("qwen3", "float32", True),
        ("qwen3", "bfloat16", False),
        ("qwen3_moe", "bfloat16", True),
        ("gpt_oss", "float32", True),
        ("qwen3_5_text", "bfloat16", True),
        ("qwen3_5_text", "float32", True),
        ("nemotron_h", "bfloat16", True),
        ("lfm2", "float16", True),
        ("gemma4_text-e2b", "bfloat16", True),
        ("deepseek_v3", "bfloat16", True),
    ],
)
def test_matches_peft(built, family, dtype, compile):
    setup = built(family)
    with LLM(setup.model, dtype=dtype, compile=compile, **SETTINGS) as llm:
        llm.llm_engine.core.executor.capture_remaining_graphs()
        with watching_builds() as late_builds:
            outputs = [o for batch in BATCHES for o in generate(llm, setup.loras, batch, scored(6))]
            # Without its prompts' scores, the largest step leaves rows out of its last layer.
            unscored = dataclasses.replace(scored(6), prompt_logprobs=None)
            outputs += generate(llm, setup.loras, BATCHES[-1], unscored)
        assert not late_builds
        assert (llm.compile_stats.graphs_captured > 0) == compile
    if dtype == "float32":
        exact = Oracle(setup.model, device="cuda")
        for output in outputs:
            exact.assert_matches(output)
    else:
        assert_within_twice_pefts_error(setup, outputs, getattr(torch, dtype))


def assert_within_twice_pefts_error(setup, outputs, dtype):
    exact, rounded = Oracle(setup.model, device="cuda"), Oracle(setup.model, dtype, "cuda")
    for lora in setup.loras:
        own = [output for output in outputs if output.lora_request == lora]
        truth = torch.cat([exact.for_output(output, lora) for output in own])
        pefts = torch.cat([rounded.for_output(output, lora) for output in own])
        assert (torch.cat([ours(output) for output in own]) - truth).norm() <= 2 * (
            pefts - truth
        ).norm()


def test_graphs_change_nothing_while_the_adapter_mix_changes(built):
    setup, results = built("qwen3"), []
    # Requests end at different times, and adapters are first loaded after capture.
    params = [scored(max_tokens=2 + 3 * i % 20) for i in range(20)]
    for cuda_graphs in (True, False):
        with LLM(setup.model, dtype="float32", cuda_graphs=cuda_graphs, **SETTINGS) as llm:
            mixes = [[None], setup.loras, setup.loras[1:2], setup.loras[::-1]]
            llm.llm_engine.core.executor.capture_remaining_graphs()
            with watching_builds() as builds, spying_on(torch.cuda.CUDAGraph, "replay") as replay:
                outputs = [o for mix in mixes for o in generate(llm, mix, range(1, 21), params)]
            results.append(outputs)
            assert builds == []
            assert replay.called == cuda_graphs
    for replayed, launched in zip(*results, strict=True):
        assert replayed.outputs[0].token_ids == launched.outputs[0].token_ids
        torch.testing.assert_close(
            ours(replayed).sort()[0], ours(launched).sort()[0], atol=1e-4, rtol=0
        )


def test_drafts_and_snapshots_of_recurrent_state_inside_graphs(built):
    setup = built("qwen3_5_text")
    drafts = {"method": "draft_model", "model": setup.model, "num_speculative_tokens": 3}
    settings = SETTINGS | {"enable_prefix_caching": True, "dtype": "float32"}
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=3)
    with LLM(setup.model, speculative_config=drafts | {"adaptive": False}, **settings) as llm:
        first, again = (generate(llm, setup.loras, [700, 50, 125], params) for _ in range(2))
        assert llm.speculation_stats[None].rate > 0.9 > llm.speculation_stats["all"].rate
    assert [output.num_cached_tokens for output in again] == [640, 0, 64]
    oracle = Oracle(setup.model, device="cuda")
    for output in first + again:
        oracle.assert_matches(output)


def test_a_float32_checkpoint_says_how_to_get_16_bits(llama, caplog):
    for dtype, is_warned in (("float32", False), ("auto", True)):
        with LLM(llama.model, dtype=dtype, compile=False, **SETTINGS):
            assert ("--dtype bfloat16" in caplog.text) == is_warned


def differences(run, expected):
    """For each request that differs: its index, and its first (row, token, logprob) that does."""
    return [
        (index, next(pair for pair in itertools.zip_longest(own, other) if pair[0] != pair[1]))
        for index, (own, other) in enumerate(zip(run, expected, strict=True))
        if own != other
    ]


def test_runs_repeat_bit_for_bit_without_a_sync_and_close_frees_memory(built):
    setup, runs, left = built("qwen3"), [], []
    drawn = SamplingParams(
        seed=1, top_p=0.9, top_k=50, frequency_penalty=1, min_tokens=3, logprobs=1
    )
    for _ in range(2):
        with LLM(setup.model, dtype="bfloat16", **SETTINGS) as llm:
            for lora in filter(None, setup.loras):
                llm.llm_engine.add_lora(lora)
            llm.llm_engine.core.executor.capture_remaining_graphs()
            torch.cuda.set_sync_debug_mode("error")
            try:
                for _ in range(2):
                    outputs = generate(
                        llm, setup.loras, range(1, 300, 10), [scored(40), drawn] * 15
                    )
                    runs.append([reported(output) for output in outputs])
            finally:
                torch.cuda.set_sync_debug_mode("default")
            held = torch.cuda.memory_allocated()
        gc.collect()
        left.append(torch.cuda.memory_allocated())
        assert held - left[-1] > SETTINGS["kv_cache_memory_bytes"] + 2**28
    assert [differences(run, runs[0]) for run in runs] == [[]] * 4
    assert left[1] - left[0] < 2**27


def test_dependent_launch_can_be_turned_off_and_changes_no_bit(built, tmp_path):
    if torch.cuda.get_device_capability() < (9, 0) or torch.version.hip:
        pytest.skip("this card has no dependent launch")
    setup = built("qwen3")
    settings = SETTINGS | {"dtype": "bfloat16", "cache_dir": str(tmp_path)}
    del settings["skip_tokenizer_init"]
    command = ("-m", "tests.runner.starting", setup.model, setup.loras[0].lora_path)
    processes = [
        spawn(*command, json.dumps(settings), COMPILED_LORA_DEPENDENT_LAUNCH=is_on)
        for is_on in (0, 1)
    ]
    off, on = (json.loads(finish(process)) for process in processes)
    assert off["answers"] == on["answers"]
    for report, is_on in ((off, False), (on, True)):
        kernels = list((tmp_path / "v1" / report["cache_key"]).glob("triton/*/[!_]*_kernel.json"))
        assert {json.loads(path.read_text())["launch_pdl"] for path in kernels} == {is_on}


def test_memory_that_cannot_be_page_locked_leaves_no_error_behind(monkeypatch, caplog):
    monkeypatch.setattr(pinned_memory, "_FOR_EVERY_DEVICE", 0xFFFF)  # flags that CUDA refuses
    values = pinned_memory.zeros(4096, torch.float16, torch.device("cuda", 0))
    assert "not page-locked" in caplog.text
    assert (values.cuda() + 1).sum() == 4096
