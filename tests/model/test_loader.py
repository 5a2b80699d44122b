import pytest
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaAttention

from compiled_lora import LLM, ConfigError, UnsupportedModelError
from tests.conftest import CPU
from tests.models import make_model


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("llama", {"attn_logit_softcapping": 5.0}, "soft-capping in its config"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "non-causal"),
        ("deepseek_v3", {"first_k_dense_replace": 3}, "latent attention"),
        ("mamba", {}, "state-space layers"),
        ("roberta", {"is_decoder": True}, "position, from 0"),
        ("bloom", {}, "BloomForCausalLM cannot be served"),
        ("lfm2", {"full_attn_idxs": [1]}, "conv layers"),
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
    with pytest.raises(ConfigError, match=r"lacks 1 weights, such as model\.layers\.1\.mlp\.up"):
        LLM(tmp_path, compile=False, **CPU)
