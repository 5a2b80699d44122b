import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaAttention

from compiled_lora import LLM, ConfigError, UnsupportedModelError
from compiled_lora.api.config import EngineConfig
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.model.loader import load_model
from tests.conftest import CPU
from tests.models import Oracle, load_base, make_model, make_multimodal, random_prompt, scored

_PHIMOE_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
_PHIMOE_ROPE |= {"short_mscale": 1.1, "long_mscale": 1.2, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("phimoe", {"rope_parameters": _PHIMOE_ROPE}, "RoPE depends on the longest request"),
        ("llama", {"head_dim": 520}, "heads wider than 512"),
        ("llama", {"attn_logit_softcapping": 5.0}, "soft-capping in its config"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "non-causal"),
        ("mamba", {}, "mixes tokens by other means"),
        ("jetmoe", {"kv_channels": 16}, "experts do not go through"),
        ("roberta", {"is_decoder": True}, "position, from 0"),
        ("bloom", {}, "BloomForCausalLM cannot be served"),
        ("minimax", {}, "it has linear_attention layers"),
    ],
)
def test_what_we_would_get_wrong_is_refused(tmp_path, family, settings, message):
    with pytest.raises(UnsupportedModelError, match=message):
        LLM(make_model(tmp_path, family, **settings), compile=False, **CPU)


def test_a_model_with_its_own_table_of_attentions_is_refused(tmp_path, monkeypatch):
    model = make_model(tmp_path)

    def look_up(_, config, *args, **kwargs):
        return {"eager": None}[config._attn_implementation]  # noqa: SLF001 (as such models do)

    monkeypatch.setattr(LlamaAttention, "__init__", look_up)
    with pytest.raises(
        UnsupportedModelError, match="does not use transformers' attention interface"
    ):
        LLM(model, compile=False, **CPU)


def test_missing_weights_are_not_made_up(tmp_path):
    path = make_model(tmp_path) / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if "1.mlp.up" not in k}, path)
    with pytest.raises(ConfigError, match=r"lacks 1 weight, such as model\.layers\.1\.mlp\.up"):
        LLM(tmp_path, compile=False, **CPU)


def load(folder, dtype=torch.float32, **settings):
    config = EngineConfig(model=str(folder), device="cpu", **settings)
    return load_model(config, load_hf_config(config), torch.device("cpu"), dtype)


def assert_loads_as_transformers_does(folder, dtype=torch.float32):
    ours, theirs = load(folder, dtype).model, load_base(folder, dtype)
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        found, expected = (dict(tensors(m, remove_duplicate=False)) for m in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return ours


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


def pickled(folder):
    path = folder / "model.safetensors"
    torch.save(load_file(path), folder / "pytorch_model.bin")
    path.unlink()
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "mixtral", "gpt_oss"])
def test_values_and_dtypes_are_those_of_from_pretrained(tmp_path, family, dtype):
    assert_loads_as_transformers_does(make_model(tmp_path, family), dtype)


def test_a_checkpoint_in_several_files(llama, tmp_path):
    load_base(llama.model).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_loads_as_transformers_does(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pickled_checkpoint(tmp_path, ranks):
    model = pickled(make_model(tmp_path))
    with LLM(model, compile=False, tensor_parallel_size=ranks, **CPU) as llm:
        Oracle(model).assert_matches(*llm.generate(random_prompt(9), scored()))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    make_model(tmp_path)
    path = (pickled(tmp_path) if name.endswith(".bin") else tmp_path) / name
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ConfigError, match=f"{name} cannot be read"):
        load(tmp_path)


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda saved: saved, True),
        (lambda saved: saved | {HEAD: saved[EMBEDDING]}, True),
        (lambda saved: {HEAD: saved.pop(EMBEDDING)} | saved, True),
        (lambda saved: saved | {HEAD: saved[EMBEDDING] + 1}, False),
    ],
    ids=["embedding alone", "both", "head alone", "both, trained apart"],
)
def test_tied_weights(tmp_path, change, is_tied):
    rewrite(make_model(tmp_path, "qwen3"), change)
    model = assert_loads_as_transformers_does(tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied


def test_a_weight_of_another_shape_is_named(tmp_path):
    rewrite(make_model(tmp_path), lambda saved: saved | {HEAD: saved[HEAD][:-1]})
    with pytest.raises(ConfigError, match=f"{HEAD} has another shape"):
        load(tmp_path)


def test_a_tensor_that_the_model_does_not_use_is_reported(tmp_path, caplog):
    rewrite(make_model(tmp_path), lambda saved: saved | {"v_head.weight": torch.ones(2)})
    load(tmp_path)
    assert "does not use 1 tensors, such as v_head.weight" in caplog.text


def test_an_adapter_in_the_models_folder_is_reported_and_not_applied(llama, tmp_path, caplog):
    for source in (llama.model, llama.loras[0].lora_path):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    with LLM(tmp_path, compile=False, **CPU) as llm:
        llama.oracle.assert_matches(*llm.generate(random_prompt(9), scored()))
    assert "adapter" in caplog.text


def test_stop_tokens_come_from_the_generation_config_or_else_the_models(tmp_path):
    path = make_model(tmp_path) / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": [5, 7]}))
    assert load(tmp_path).eos_token_ids == {5, 7}
    path.unlink()
    assert load(tmp_path).eos_token_ids == {2}


def test_stop_tokens_are_found_in_a_multimodal_configs_text_model(tmp_path):
    make_multimodal(tmp_path, "gemma3")
    (tmp_path / "model" / "generation_config.json").unlink()
    assert load(tmp_path / "model").eos_token_ids == {2}


def test_dummy_weights_follow_the_seed_and_leave_the_programs_generator_alone(llama):
    before = torch.get_rng_state()
    heads = [load(llama.model, load_format="dummy", seed=s).model.lm_head.weight for s in (1, 1, 2)]
    assert [torch.equal(heads[0], other) for other in heads[1:]] == [True, False]
    assert torch.equal(torch.get_rng_state(), before)
