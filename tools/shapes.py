"""The benchmark's models: real architectures, run with random weights."""

from typing import Any, NamedTuple


class Format(NamedTuple):
    """What gives a model's weights one format: fields of its config, or the engine's settings."""

    config: dict[str, Any] = {}  # noqa: RUF012
    settings: dict[str, Any] = {}  # noqa: RUF012


_COMMON = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "attention_bias": False,
    "max_position_embeddings": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        **_COMMON,
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 128256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    },
    "qwen3-1.7b": {
        **_COMMON,
        "model_type": "qwen3",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "vocab_size": 151936,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": True,
    },
    "qwen3.5-9b": {
        **_COMMON,
        "model_type": "qwen3_5_text",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "vocab_size": 248320,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "tie_word_embeddings": False,
    },
    "qwen3-30b-a3b": {
        **_COMMON,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": False,
    },
}


def _checkpoint(quant_method: str, **fields: object) -> Format:
    return Format(config={"quantization_config": {"quant_method": quant_method, **fields}})


def _compressed_tensors(packing: str, **weights: object) -> Format:
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return _checkpoint(
        "compressed-tensors",
        format=f"{packing}-quantized",
        quantization_status="compressed",
        config_groups={"group_0": group},
        ignore=["lm_head", "re:.*mlp.gate$"],
    )


FORMATS: dict[str, Format] = {
    "bf16": Format(),
    "fp8": Format(settings={"quantization": "fp8"}),
    "fp8-blocks": _checkpoint("fp8", weight_block_size=[128, 128], activation_scheme="dynamic"),
    "fp8-weights": _compressed_tensors("float", num_bits=8, type="float", strategy="channel"),
    "w4a16": _compressed_tensors("pack", num_bits=4, type="int", strategy="group", group_size=128),
    "awq": _checkpoint("awq", bits=4, group_size=128, zero_point=True, version="gemm"),
    "nf4": Format(settings={"quantization": "bitsandbytes"}),
    "nvfp4": _compressed_tensors(
        "nvfp4-pack", num_bits=4, type="float", strategy="tensor_group", group_size=16
    ),
    "mxfp4": _compressed_tensors(
        "mxfp4-pack", num_bits=4, type="float", strategy="group", group_size=32
    ),
}


def linears(config: dict[str, Any], layer: int = 0) -> dict[str, tuple[int, int]]:
    """(inputs, outputs) of each linear in a layer, every expert's included."""
    hidden = config["hidden_size"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    mlps = [f"mlp.experts.{index}" for index in range(config.get("num_experts", 0))] or ["mlp"]
    is_recurrent = "layer_types" in config and config["layer_types"][layer] == "linear_attention"
    return {
        **(_delta_net(config) if is_recurrent else _attention(config)),
        **{f"{mlp}.{name}_proj": (hidden, inner) for mlp in mlps for name in ("gate", "up")},
        **{f"{mlp}.down_proj": (inner, hidden) for mlp in mlps},
    }


def _attention(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden = config["hidden_size"]
    query = config["num_attention_heads"] * config["head_dim"]
    key = config["num_key_value_heads"] * config["head_dim"]
    has_output_gate = config["model_type"] == "qwen3_5_text"
    return {
        "self_attn.q_proj": (hidden, 2 * query if has_output_gate else query),
        "self_attn.k_proj": (hidden, key),
        "self_attn.v_proj": (hidden, key),
        "self_attn.o_proj": (query, hidden),
    }


def _delta_net(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    key = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    value = heads * config["linear_value_head_dim"]
    return {
        "linear_attn.in_proj_qkv": (hidden, 2 * key + value),
        "linear_attn.in_proj_z": (hidden, value),
        "linear_attn.in_proj_b": (hidden, heads),
        "linear_attn.in_proj_a": (hidden, heads),
        "linear_attn.out_proj": (value, hidden),
    }
