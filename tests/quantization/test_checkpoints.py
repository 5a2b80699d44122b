"""Each format, as its library writes it, against PEFT on the weights as that library reads them."""

import logging

import pytest
import torch

from compiled_lora import LLM
from compiled_lora.api.config import EngineConfig
from compiled_lora.model.hf.build import load_reference_model
from compiled_lora.model.hf.config import load_hf_config
from tests.conftest import CPU
from tests.models import Oracle, generate
from tests.quantization.checkpoints import ORACLE, edit_config, read_tensors, write_tensors
from tests.quantization.published import (
    NOT_SERVED,
    ON_THE_CPU,
    load,
    quantized_weights,
    text_values_of,
    values_of,
)

ROUNDING = {"rtol": 3e-7, "atol": 0}
"""Two scales may be multiplied in either order."""


def assert_same_values(model, checkpoint):
    torch.testing.assert_close(values_of(model), text_values_of(checkpoint.dequantized), **ROUNDING)


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_values_are_the_librarys_and_stay_quantised(published, name, caplog):
    checkpoint = published(name)
    model = load(checkpoint.folder, **checkpoint.settings).model
    assert not [r for r in caplog.records if r.name.startswith("compiled_lora") and r.levelno > 20]
    assert_same_values(model, checkpoint)
    oracle = read_tensors(checkpoint.folder, ORACLE)
    linears = [
        t for key, t in oracle.items() if not key.endswith(("embed_tokens.weight", "gate.weight"))
    ]
    weights = quantized_weights(model)
    assert sum(w.shape.numel() for w in weights.values()) == sum(t.numel() for t in linears)
    for own, weight in weights.items():
        assert model.get_parameter(own).untyped_storage().nbytes() == 4
        assert weight.nbytes < 1.5 * weight.shape.numel()  # such short rows are mostly padding


@pytest.mark.parametrize("name", [name for name in ON_THE_CPU if name not in NOT_SERVED])
def test_matches_peft(published, name):
    checkpoint = published(name)
    oracle = Oracle(checkpoint.dequantized)
    with LLM(checkpoint.folder, compile=False, **CPU, **checkpoint.settings) as llm:
        for output in generate(llm, [*checkpoint.loras, None], [9, 20, 5]):
            oracle.assert_matches(output)


@pytest.mark.parametrize("name", ["ct-fp8-channel", "gpt-oss", "bnb-conv1d", "at-load-fp8"])
def test_the_reference_model_is_transformers_own_on_those_values(published, name):
    checkpoint = published(name)
    config = EngineConfig(model=str(checkpoint.folder), **checkpoint.settings)
    reference = load_reference_model(config, torch.device("cpu"), torch.float32)
    assert not quantized_weights(reference)
    tokens = list(range(3, 30))
    found, expected = (Oracle(m).logprobs(tokens) for m in (reference, checkpoint.dequantized))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "quantizes_inputs"),
    [
        ("ct-fp8-tensor", True),
        ("ct-fp8-block", True),
        ("fp8-tensor", True),
        ("modelopt-fp8", True),
        ("at-load-fp8", True),
        ("modelopt-fp8-block", False),
        ("ct-nvfp4", False),
    ],
)
def test_inputs_are_quantised_if_the_scheme_has_fp8_activations(published, name, quantizes_inputs):
    checkpoint = published(name)
    weights = quantized_weights(load(checkpoint.folder, **checkpoint.settings).model)
    assert {weight.quantizes_inputs for weight in weights.values()} == {quantizes_inputs}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ct-fp8-tensor", "14 static scales for activations"),
        ("ct-fp8-tensor", "only for kv_cache_dtype='fp8'"),
        ("ct-nvfp4", "input_global_scale, are not needed"),
        ("ct-w4a16-embedding", "dequantised 1 weights"),
        ("bnb-experts", "such as model.layers.0.mlp.gate.weight"),
    ],
)
def test_the_log_says_what_is_not_used_as_it_was_saved(published, name, message, caplog):
    with caplog.at_level(logging.INFO, "compiled_lora"):
        load(published(name).folder)
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize(("name", "dtype"), [("gpt-oss", torch.bfloat16), ("awq", torch.float16)])
def test_the_models_own_dtype_has_16_bits_even_if_its_config_gives_none(published, name, dtype):
    assert load_hf_config(EngineConfig(model=str(published(name).folder))).dtype == dtype


def move_to_the_text_config(config):
    config["text_config"]["quantization_config"] = config.pop("quantization_config")


def use_the_old_name(config):
    config["compression_config"] = config.pop("quantization_config")


def target_the_names_in_memory(config):
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["targets"] = [r"re:model\.language_model\.layers\."]


@pytest.mark.parametrize(
    "change", [move_to_the_text_config, use_the_old_name, target_the_names_in_memory]
)
def test_other_ways_to_write_a_multimodal_config(published, tmp_path, change):
    checkpoint = published("ct-fp8-channel")
    edit_config(folder := checkpoint.copy(tmp_path), change)
    assert_same_values(load(folder).model, checkpoint)


def test_gptq_zeros_that_borrowed_from_their_neighbours(published, tmp_path):
    """GPTQModel makes the first version's zeros by subtracting from whole words."""
    first, second = (published("gptq-v2").copy(tmp_path / own) for own in ("v1", "v2"))
    tensors = read_tensors(second)
    zeros = {key: words & ~0xF0 for key, words in tensors.items() if key.endswith("qzeros")}
    write_tensors(second, tensors | zeros)
    write_tensors(first, tensors | {key: words - 0x11111111 for key, words in zeros.items()})
    edit_config(
        first, lambda config: config["quantization_config"].update(checkpoint_format="gptq")
    )
    found, expected = (values_of(load(folder).model) for folder in (first, second))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_linear_that_gptq_skipped_without_a_word_is_loaded_and_reported(
    published, tmp_path, caplog
):
    checkpoint, module = published("gptq"), "model.layers.0.mlp.up_proj."
    folder = checkpoint.copy(tmp_path)
    tensors = {key: t for key, t in read_tensors(folder).items() if not key.startswith(module)}
    whole = f"{module}weight"
    write_tensors(folder, tensors | {whole: read_tensors(folder, ORACLE)[whole]})
    with caplog.at_level(logging.INFO, "compiled_lora"):
        assert_same_values(load(folder).model, checkpoint)
    assert f"such as {whole}, are not quantised" in caplog.text


def test_a_field_that_we_do_not_know_is_reported(published, tmp_path, caplog):
    folder = published("awq").copy(tmp_path)
    edit_config(folder, lambda config: config["quantization_config"].update(novelty=3))
    load(folder)
    assert "not known, and have no effect: quantization_config.novelty" in caplog.text


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ct-fp8-tensor", "k_scale", "v_scale"),
        ("modelopt-fp8", "k_proj.k_scale", "v_proj.v_scale"),
    ],
)
def test_kv_scales_are_read_for_each_attention(published, name, key, value):
    folder = published(name).folder
    tensors, loaded = read_tensors(folder), load(folder, kv_cache_dtype="fp8_e4m3")
    modules = [name for name, _ in loaded.model.named_modules() if name.endswith("self_attn")]
    assert loaded.kv_scales == {
        module: (tensors[f"{module}.{key}"].item(), tensors[f"{module}.{value}"].item())
        for module in modules
    }


def test_one_kv_scale_serves_both_and_goes_by_the_text_models_name(published, tmp_path):
    folder = published("ct-fp8-channel").copy(tmp_path)
    tensors = read_tensors(folder)
    (key,) = (k for k in tensors if "language_model" in k and k.endswith("q_proj.weight"))
    write_tensors(folder, tensors | {key.replace("q_proj.weight", "kv_scale"): torch.tensor(0.25)})
    assert load(folder, kv_cache_dtype="fp8").kv_scales == {
        "model.layers.0.self_attn": (0.25, 0.25)
    }
