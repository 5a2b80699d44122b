"""The `quantization` setting, dummy weights, shards, and the memory that loading asks for."""

import pytest
import torch
import transformers

from compiled_lora import ConfigError
from compiled_lora.api.config import EngineConfig
from compiled_lora.distributed.tp_plan import sharding_for
from compiled_lora.model import weight_loader
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.runner.models import load_models
from compiled_lora.speculation.draft_model import find_draft_model
from tests.models import make_model
from tests.quantization.checkpoints import dequantize_with_bitsandbytes
from tests.quantization.published import load, quantized_weights, values_of

MIXTURE = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        # Enough nested scales that rounding them in another way would show.
        ("llama", {"hidden_size": 256, "intermediate_size": 1040, "num_hidden_layers": 2}),
        ("gpt2", {}),
        ("qwen2_moe", MIXTURE),
    ],
)
def test_nf4_is_bit_for_bit_what_a_qlora_trainer_has(tmp_path, family, sizes):
    bnb = pytest.importorskip("bitsandbytes")
    folder = make_model(tmp_path, family, **sizes)
    qlora = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    trainers = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=qlora, device_map="cpu"
    )
    expected = {
        name: dequantize_with_bitsandbytes(weight.data, weight.quant_state)
        for name, weight in trainers.named_parameters()
        if isinstance(weight, bnb.nn.Params4bit)
    }
    weights = quantized_weights(load(folder, quantization="bitsandbytes").model)
    found = {
        n: w.dequantize().T if family == "gpt2" else w.dequantize() for n, w in weights.items()
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_fp8_leaves_the_head_and_the_routers_whole(tmp_path):
    model = load(make_model(tmp_path, "qwen2_moe", **MIXTURE), quantization="fp8").model
    matrices = {name for name, parameter in model.named_parameters() if parameter.dim() > 1}
    whole = {name.split(".")[-2] for name in matrices - quantized_weights(model).keys()}
    assert whole == {"embed_tokens", "lm_head", "gate", "shared_expert_gate"}


@pytest.mark.parametrize("quantization", ["fp8", "bitsandbytes"])
def test_what_the_model_keeps_in_float32_is_left_whole(llama, monkeypatch, quantization):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules", ["o_proj"])
    weights = quantized_weights(load(llama.model, quantization=quantization).model)
    assert len(weights) == 3 * 6
    assert not any("o_proj" in name for name in weights)


def test_rows_that_nf4_cannot_hold_are_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match=r"down_proj\.weight in NF4: .* and it has 104"):
        load(make_model(tmp_path, intermediate_size=104), quantization="bitsandbytes")


def test_a_draft_model_does_not_inherit_the_setting(llama):
    draft = {"method": "draft_model", "model": str(llama.model), "num_speculative_tokens": 2}
    settings = {"quantization": "fp8", "speculative_config": draft}
    config = EngineConfig.from_arguments(llama.model, settings)
    hf_config = load_hf_config(config)
    models = load_models(
        config, hf_config, torch.device("cpu"), find_draft_model(config, hf_config)
    )
    assert [bool(quantized_weights(served.loaded.model)) for served in models] == [True, False]


DUMMIES = [
    *("ct-w4a16", "ct-w4a16-experts", "ct-fp8-channel", "ct-fp8-block", "ct-nvfp4", "ct-mixed"),
    *("fp8-tensor", "bnb-nf4", "bnb-fp4", "awq", "gptq", "gpt-oss", "modelopt-mixed-experts"),
    *("at-load-fp8", "at-load-nf4-on-a-gpu"),
]


@pytest.mark.parametrize("name", DUMMIES)
def test_dummy_weights_have_the_checkpoints_forms_and_the_usual_spread(published, tmp_path, name):
    checkpoint = published(name)
    folder = checkpoint.copy(tmp_path)
    real = quantized_weights(load(folder, **checkpoint.settings).model)
    (folder / "model.safetensors").unlink()
    model = load(folder, load_format="dummy", **checkpoint.settings).model
    dummy = quantized_weights(model)
    assert {n: w.signature for n, w in dummy.items()} == {n: w.signature for n, w in real.items()}
    for weight in dummy.values():
        values = weight.dequantize()
        assert values.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
        assert values.mean().abs() < 0.1 * values.std()


def test_dummy_weights_follow_the_seed_and_differ_between_layers_and_experts(published):
    folder = published("gpt-oss").folder
    first, again, other = (
        values_of(load(folder, load_format="dummy", seed=seed).model) for seed in (1, 1, 2)
    )
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(first[name], again[name])
    assert not torch.equal(first[name], other[name])
    assert not torch.equal(first[name], first[name.replace(".0.", ".1.")])
    assert not torch.equal(first[name][0], first[name][1])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("ct-w4a16", "ct-nvfp4", "awq-experts", "gpt-oss", "at-load-fp8")),
        ("ct-w4a16-embedding", {}),
        ("at-load-nf4-on-a-gpu", {}),
        ("ct-w4a16", {"load_format": "dummy"}),
    ],
)
def test_values_do_not_depend_on_the_ranks(published, name, settings):
    checkpoint = published(name)
    settings = settings | checkpoint.settings
    whole = load(checkpoint.folder, **settings).model
    expected = values_of(whole)
    config = EngineConfig(model=str(checkpoint.folder), tensor_parallel_size=2)
    for rank in range(2):
        loaded = load(checkpoint.folder, sharding=sharding_for(config, rank), **settings)
        shards = quantized_weights(loaded.model)
        assert shards.keys() == quantized_weights(whole).keys()
        for own, shard in shards.items():
            assert torch.equal(shard.dequantize(), loaded.shard_rules[own].cut(expected[own], rank))
            assert torch.equal(loaded.unsharded[own].dequantize(), expected[own])


@pytest.mark.parametrize("name", ["ct-w4a16", "at-load-nf4-on-a-gpu"])
def test_free_memory_need_only_hold_the_quantised_weights(published, monkeypatch, name):
    checkpoint = published(name)
    model = load(checkpoint.folder, **checkpoint.settings).model
    weights = quantized_weights(model)
    assert all(weight.nbytes < 0.6 * weight.shape.numel() for weight in weights.values())
    size = sum(weights.get(own, parameter).nbytes for own, parameter in model.named_parameters())
    monkeypatch.setattr(weight_loader, "available_memory", lambda: size)
    load(checkpoint.folder, **checkpoint.settings)
    monkeypatch.setattr(weight_loader, "available_memory", lambda: size - 1)
    with pytest.raises(ConfigError, match="too little memory"):
        load(checkpoint.folder, **checkpoint.settings)
