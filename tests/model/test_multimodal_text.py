"""Multimodal checkpoints' text, with or without a causal-LM class, against the whole model."""

import pytest
import transformers

from compiled_lora import LLM, LoRARequest
from compiled_lora.cli.peft_comparison import verify
from tests.conftest import CPU
from tests.model.preemption import assert_matches_after_preemption
from tests.models import Oracle, downloaded, generate, make_adapter, scored
from tools import sweep

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "qwen3_5",
        "gemma4",
        "cohere2_vision",  # whose text model's own class would scale the logits
        "mistral4",  # a text model that transformers lists only as multimodal
        "chameleon",  # whose head reads its body's attributes
    ],
)
def test_the_sweep_finds_a_match(model_type):
    result = sweep.check(model_type)
    assert result.verdict == "matches"
    assert "without its adapter" not in result.detail


@pytest.mark.parametrize(
    "model_type", [pytest.param("qwen2_5_vl", marks=pytest.mark.slow), "qwen3_vl"]
)
def test_a_text_model_without_a_class_is_traced_and_verified(
    tmp_path, model_type, without_inductor
):
    whole = sweep.make_model(model_type, tmp_path / "model")
    lora = LoRARequest("a", 1, make_adapter(whole, tmp_path / "a", target_modules="all-linear"))
    llm = LLM(tmp_path / "model", kv_cache_memory_bytes=2**21, **CPU)
    for output in generate(llm, [lora, None], [130, 30, 1]):
        Oracle(whole).assert_matches(output)
    verdict = verify(str(tmp_path / "model"), CPU | {"compile": False}, lora, None)
    assert verdict.matches
    assert verdict.has_effect


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_a_text_model_without_a_class_after_preemption(tmp_path, model_type):
    whole = sweep.make_model(model_type, tmp_path / "model")
    lora = LoRARequest("a", 1, make_adapter(whole, tmp_path / "a", target_modules="all-linear"))
    assert_matches_after_preemption(tmp_path / "model", lora, Oracle(whole))


def test_a_model_that_embeds_more_tokens_than_it_predicts_takes_adapters(tmp_path):
    whole = sweep.make_model("mllama", tmp_path / "model")
    modules = r".*language_model.*self_attn\.q_proj"
    lora = LoRARequest("a", 1, make_adapter(whole, tmp_path / "a", target_modules=modules))
    (output,) = generate(LLM(tmp_path / "model", compile=False, **CPU), [lora], [30])
    Oracle(whole).assert_matches(output)


@pytest.fixture
def smol_vlm(tmp_path):
    """An adapter on every linear, and the oracle."""
    auto = transformers.AutoModelForMultimodalLM
    whole = auto.from_pretrained(downloaded(SMOL_VLM), dtype="float32", attn_implementation="eager")
    folder = make_adapter(whole, tmp_path, strength=0.01, target_modules="all-linear")
    return LoRARequest("a", 1, folder), Oracle(whole)


@pytest.mark.long
def test_the_real_smolvlm(smol_vlm):
    lora, oracle = smol_vlm
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(downloaded(SMOL_VLM), device="cpu", compile=False) as llm:
        outputs = llm.chat([question] * 2, scored(8), lora_request=[None, lora], use_tqdm=False)
    assert "Paris" in outputs[0].outputs[0].text
    for output in outputs:
        oracle.assert_matches(output)


@pytest.mark.slow
def test_the_real_smolvlm_compiled_and_after_preemption(smol_vlm):
    lora, oracle = smol_vlm
    with LLM(downloaded(SMOL_VLM), **CPU) as llm:
        for output in [*generate(llm, [lora, None], [130, 30]), *generate(llm, [lora], [1])]:
            oracle.assert_matches(output)
    assert_matches_after_preemption(downloaded(SMOL_VLM), lora, oracle)
