"""Each family against transformers and PEFT, with prompts longer than any window."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx

from compiled_lora import LLM, LoRARequest
from compiled_lora.compiler import build, internals
from tests.conftest import CPU
from tests.models import (
    FAMILIES,
    MULTIMODAL,
    Oracle,
    generate,
    make_adapter,
    make_model,
    make_multimodal,
)

THROUGH_INDUCTOR = ["gpt2", "gpt_oss", "qwen3_moe"]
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


@pytest.fixture
def without_inductor(monkeypatch, tmp_path):
    """Pieces are traced, split and rewritten by our passes, and then run as FX graphs."""
    modules = []

    def compile_piece(piece, inputs, settings):
        functional = torch.func.functionalize(piece)
        modules.append(make_fx(functional, select_decomp_table(), "symbolic")(*inputs))
        remove_noop_ops(modules[-1].graph)  # as Inductor does before our passes
        settings["post_grad_custom_pre_pass"](modules[-1].graph)
        modules[-1].recompile()
        return bytes([len(modules) - 1])

    monkeypatch.setattr(internals, "compile_piece", compile_piece)
    monkeypatch.setattr(internals, "load_piece", lambda data: modules[data[0]])
    monkeypatch.setattr(build, "GPU_ONLY", ())
    monkeypatch.setenv("COMPILED_LORA_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in THROUGH_INDUCTOR])
def test_traced_split_and_rewritten(tiny, family, without_inductor):
    llm = LLM(tiny(family).model, kv_cache_memory_bytes=2**21, **CPU)  # these graphs copy it
    assert llm.compile_stats.fusions["fuse_expand"] > 0
    assert (llm.compile_stats.fusions["gate_gemm"] > 0) == (family in MIXTURES)
    assert (llm.compile_stats.fusions["fuse_norm"] > 0) == (family not in ("gpt_neox", "phimoe"))
    assert llm.compile_stats.fusions["fuse_rotary"] > 0 or family in (
        "gemma3_text",
        "gpt_neox",
        "phi3",
    )
    assert_all_match(tiny(family), llm)


@pytest.mark.parametrize("family", THROUGH_INDUCTOR)
def test_compiled(tiny, family, monkeypatch, tmp_path):
    monkeypatch.setattr(build, "GPU_ONLY", ())
    llm = LLM(tiny(family).model, cache_dir=tmp_path, **CPU)
    assert_all_match(tiny(family), llm)
    if family in MIXTURES:
        # Layers share their pieces: one between two attentions, and one after the last.
        assert llm.compile_stats.fusions["gate_gemm"] == 2
        assert llm.compile_stats.fusions["router_top_k"] == 2


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, kind):
    whole, lora = make_multimodal(tmp_path, kind)
    llm = LLM(tmp_path / "model", compile=False, **CPU)
    for output in generate(llm, [lora, None], [40, 30]):
        Oracle(whole).assert_matches(output)
