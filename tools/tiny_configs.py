"""Shrinks any architecture's default config, and keeps each of its kinds of layer."""

import inspect
import re
from typing import Any

import transformers
from transformers import PreTrainedConfig

_VOCAB = 320
_SIZES: dict[int, str] = {
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace bos_token_id depth",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts eos_token_id
        linear_num_key_heads index_num_heads encoder_layers decoder_layers
        swa_num_key_value_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads
        encoder_attention_heads decoder_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads
        swa_num_attention_heads zero_expert_num""",
    8: """mamba_n_heads mamba_num_heads n_mamba_heads qk_rope_head_dim qk_nope_head_dim rotary_dim
        hidden_size_per_layer_input laurel_rank""",
    16: """head_dim v_head_dim global_head_dim kv_channels linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size
        mamba_chunk_size chunk_size kv_lora_rank q_lora_rank swa_head_dim""",
    20: "sliding_window sliding_window_size attention_chunk_size",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size""",
    64: """hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim text_hidden_size codebook_dim adapter_in_dim
        audio_hidden_size""",
    96: """intermediate_size intermediate_size_mlp ffn_dim n_inner d_ff dff ffn_hidden_size
        encoder_ffn_dim decoder_ffn_dim dense_intermediate_size""",
    128: "mamba_d_ssm",
    _VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions",
}
_FIELDS: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names.split()}
_FIELDS |= {"pad_token_id": 0, "is_decoder": True, "num_kv_shared_layers": 0}
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type")
_MULTI_AXIS_ROPE = re.compile("_vl|omni|glm4v|glm_ocr")

_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_IMAGE_TOKENS = {"<image>": 300, "<|extra_200|>": 301}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_SPECIAL: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": _VOCAB},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "chameleon": {"vocabulary_map": _IMAGE_TOKENS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 16},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": _IMAGE_TOKENS},
    "gemma3n_text": _ALTERNATING | {"num_kv_shared_layers": 2},
    "gemma4_text": _ALTERNATING | {"num_kv_shared_layers": 2},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "molmo2_adapter": {"vision_feature_layer": [1, 2]},
    "molmo3_adapter": {"vision_feature_layer": [1, 2]},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""For configs whose defaults lack a kind of layer, or whose sizes must agree in their own way."""


def tiny_config(model_type: str) -> PreTrainedConfig:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_tiny_fields(default))


def _tiny_fields(default: PreTrainedConfig) -> dict[str, Any]:
    """The arguments that make a config like this one, and those inside it, tiny."""
    values = vars(default)
    own = {*inspect.signature(type(default)).parameters} | values.keys()
    fields = {
        name: [size] * len(old) if isinstance(old, list | tuple) and len(old) <= 4 else size
        for name, size in _FIELDS.items()
        if name in own
        for old in [values.get(name)]
    }
    for name in _LAYER_LISTS:
        if (kinds := values.get(name)) and "num_hidden_layers" in fields:
            fields[name] = ([*dict.fromkeys(kinds)] * 4)[:4]
    if values.get("kv_lora_rank"):  # latent attention has a key for each head
        fields["num_key_value_heads"] = 4
        fields.pop("head_dim", None)
    rope = values.get("rope_parameters") or {}
    if rope.get("rope_type") not in (None, "axial") and _MULTI_AXIS_ROPE.search(default.model_type):
        quarter = int(2 * rope.get("partial_rotary_factor", 1))
        fields["rope_parameters"] = rope | {"mrope_section": [quarter, quarter, 2 * quarter]}
    for name, part in values.items():
        if isinstance(part, PreTrainedConfig):
            fields[name] = type(part)(**_tiny_fields(part))
    return fields | _SPECIAL.get(default.model_type, {})
