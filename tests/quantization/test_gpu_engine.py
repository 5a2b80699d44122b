"""Quantised bases on a GPU, compiled and in CUDA graphs."""

import json

import pytest
import torch

from compiled_lora import LLM
from compiled_lora.api.config import EngineConfig
from compiled_lora.model.hf.build import load_reference_model
from tests.models import Oracle, adapters_for, generate, make_model, make_requests, scored
from tests.processes import finish, spawn
from tests.quantization.published import load, quantized_weights
from tests.quantization.test_gpu_checkpoints import assert_within_twice_pefts_error
from tests.test_gpu import BATCHES, COMMON, SETTINGS, WIDTHS
from tests.watching import watching_builds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "quantization", "dtype"),
    [
        ("qwen3", "fp8", "bfloat16"),
        ("qwen3", "bitsandbytes", "bfloat16"),
        ("qwen3_moe", "fp8", "bfloat16"),
        ("gpt_oss", "fp8", "float32"),
        ("qwen3_5_text", "bitsandbytes", "bfloat16"),
    ],
)
def test_matches_peft(tmp_path, family, quantization, dtype):
    model = make_model(tmp_path / "model", family, "cuda", **COMMON | WIDTHS[family])
    adapters = make_requests(model, tmp_path, adapters_for(family), strength=0.01, device="cuda")
    with LLM(model, dtype=dtype, quantization=quantization, **SETTINGS) as llm:
        llm.llm_engine.core.executor.capture_remaining_graphs()
        with watching_builds() as late_builds:
            outputs = [
                output
                for batch in BATCHES
                for output in generate(llm, [*adapters, None], batch, scored(6))
            ]
        assert not late_builds
        assert llm.compile_stats.graphs_captured > 0
        rounds_inputs = quantization == "fp8" and dtype != "float32"
        assert (llm.compile_stats.fusions["fuse_quantize"] > 0) == rounds_inputs
    config = EngineConfig(model=str(model), quantization=quantization)
    dequantized = load_reference_model(config, torch.device("cuda", 0), torch.float32)
    if dtype == "float32":
        exact = Oracle(dequantized, device="cuda")
        for output in outputs:
            exact.assert_matches(output)
    else:
        weights = quantized_weights(load(model, "meta", quantization=quantization).model)
        assert_within_twice_pefts_error(outputs, dequantized, weights)


@pytest.mark.parametrize("name", ["ct-w4a16", "gpt-oss", "gptq-actorder"])
def test_a_warm_start_gives_the_same_answers(published, tmp_path, name):
    checkpoint = published(name)
    settings = {"device": "cuda", "dtype": "bfloat16", "cache_dir": str(tmp_path / "cache")}
    settings |= {"max_num_batched_tokens": 256, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**26}
    settings |= {"gpu_memory_utilization": 0.2}
    arguments = (checkpoint.folder, checkpoint.loras[0].lora_path, json.dumps(settings))
    cold, warm = (
        json.loads(finish(spawn("-m", "tests.runner.starting", *arguments))) for _ in range(2)
    )
    assert cold["pieces_compiled"] == warm["pieces_loaded"] > 0
    assert warm["answers"] == cold["answers"]
