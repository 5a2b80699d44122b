"""Each family against transformers and PEFT, with prompts longer than any window."""

from unittest import mock

import pytest
import torch

from compiled_lora import LLM, LoRARequest
from compiled_lora.compiler import build
from compiled_lora.runner import startup
from tests.conftest import CPU
from tests.model.preemption import assert_matches_after_preemption
from tests.models import (
    FAMILIES,
    HYBRIDS,
    MULTIMODAL,
    NEWER_ATTENTION,
    VOCAB,
    Oracle,
    generate,
    make_adapter,
    make_model,
    make_multimodal,
    ours,
)

THROUGH_INDUCTOR = ["gpt2", "gpt_oss", "qwen3_moe", "qwen3_5_text", "falcon_h1", "gemma4_text-e2b"]
# Slow to trace, and much like a family that is traced in every run.
RELATIVES = ["qwen3_5_moe_text", "qwen3_next", "granitemoehybrid", "granitemoehybrid-micro"]
RELATIVES += ["gemma4_text-31b", "gemma3n_text", "deepseek_v3"]
TRACED = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in RELATIVES))
    for name in FAMILIES
    if name not in THROUGH_INDUCTOR
]
MIXTURES = ["mixtral", "qwen3_moe", "granitemoe", "olmoe", "gpt_oss", "phimoe", "qwen2_moe"]


def assert_all_match(setup, llm):
    loras = [*setup.loras, None]
    for output in generate(llm, loras, [130, 47, 66, 25, 30, 1, 2]):
        setup.oracle.assert_matches(output)
    setup.oracle.assert_matches(*generate(llm, loras[-2:], [1]))


@pytest.mark.parametrize("family", FAMILIES)
def test_eager(tiny, family):
    assert_all_match(tiny(family), tiny(family).engine())


@pytest.mark.parametrize(
    ("family", "settings"),
    [("cohere", {}), ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 48}), ("starcoder2", {})],
)
def test_a_decoder_that_nobody_listed(tmp_path, family, settings):
    model = make_model(tmp_path / "model", family, **settings)
    lora = LoRARequest("a", 1, make_adapter(model, tmp_path / "a", target_modules="all-linear"))
    for output in generate(LLM(model, compile=False, **CPU), [lora, None], [110, 30]):
        Oracle(model).assert_matches(output)


@pytest.mark.parametrize("family", HYBRIDS | NEWER_ATTENTION)
def test_after_preemption(tiny, family):
    setup = tiny(family)
    assert_matches_after_preemption(setup.model, setup.loras[0], setup.oracle)


@pytest.mark.long
@pytest.mark.parametrize("family", TRACED)
def test_traced_split_and_rewritten(tiny, family, without_inductor):
    llm = LLM(tiny(family).model, kv_cache_memory_bytes=2**21, **CPU)  # these graphs copy it
    assert llm.compile_stats.fusions["fuse_expand"] > 0
    assert_all_match(tiny(family), llm)
    if family in HYBRIDS | NEWER_ATTENTION:
        return
    assert (llm.compile_stats.fusions["gate_gemm"] > 0) == (family in MIXTURES)
    assert (llm.compile_stats.fusions["fuse_norm"] > 0) == (family not in ("gpt_neox", "phimoe"))
    assert llm.compile_stats.fusions["fuse_rotary"] > 0 or family in (
        "gemma3_text",
        "gpt_neox",
        "phi3",
    )


@pytest.mark.long
@pytest.mark.parametrize("family", THROUGH_INDUCTOR)
def test_compiled(tiny, family, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "GPU_ONLY", ())
    llm = LLM(tiny(family).model, cache_dir=tmp_path, **CPU)
    assert_all_match(tiny(family), llm)
    if family in ("qwen3_5_text", "falcon_h1"):
        with mock.patch.object(startup, "probe_model", side_effect=AssertionError):
            warm = LLM(tiny(family).model, cache_dir=tmp_path, **CPU)
        assert (warm.compile_stats.traces, warm.compile_stats.pieces_compiled) == (0, 0)
        assert_all_match(tiny(family), warm)
    if family in MIXTURES:
        # Layers share their pieces: one between two attentions, and one after the last.
        assert llm.compile_stats.fusions["gate_gemm"] == 2
        assert llm.compile_stats.fusions["router_top_k"] == 2


@pytest.mark.long
def test_layers_with_slices_of_one_embedding_share_their_pieces(tmp_path, without_inductor):
    kinds = ["full_attention"] * 3
    shape = {"num_hidden_layers": 3, "layer_types": kinds, "num_kv_shared_layers": 0}
    llm = LLM(make_model(tmp_path / "model", "gemma4_text-e2b", **shape), **CPU)
    assert llm.compile_stats.pieces_compiled == 4


@pytest.mark.parametrize(("family", "is_warned"), [("gemma4_text-e2b", True), ("gpt2", False)])
def test_added_tokens_that_lack_rows_in_a_second_table_are_warned_of(
    tiny, tmp_path, caplog, family, is_warned
):
    setup = tiny(family)
    path = make_adapter(setup.model, tmp_path, vocab=VOCAB + 2, target_modules="all-linear")
    setup.engine().llm_engine.add_lora(LoRARequest("added", 77, path))
    assert ("since PEFT does not save theirs" in caplog.text) == is_warned
    assert ("row in model.embed_tokens_per_layer" in caplog.text) == is_warned


def test_a_float32_router_in_a_16_bit_model_takes_an_adapter(tiny, without_inductor):
    setup = tiny("deepseek_v3")
    only_router = {"target_modules": [], "target_parameters": ["gate.weight"]}
    path = make_adapter(setup.model, setup.model.parent / "router", strength=0.5, **only_router)
    lora = LoRARequest("router", 9, path)
    llm = LLM(setup.model, dtype="bfloat16", kv_cache_memory_bytes=2**21, **CPU)
    (output,) = generate(llm, [lora], [90])
    adapted, base = (setup.oracle.for_output(output, own) for own in (lora, None))
    pefts = Oracle(setup.model, torch.bfloat16).for_output(output, lora)
    assert (ours(output) - adapted).norm() <= 2 * (pefts - adapted).norm() < (base - adapted).norm()


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, kind):
    whole, lora = make_multimodal(tmp_path, kind)
    llm = LLM(tmp_path / "model", compile=False, **CPU)
    for output in generate(llm, [lora, None], [40, 30]):
        Oracle(whole).assert_matches(output)
