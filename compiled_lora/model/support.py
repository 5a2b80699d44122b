"""Refuses, by the name of the feature, each model that we would get wrong."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn

from .experts import is_experts
from .probe import AttentionCall, Observation, observe

TOKENS: Final = [3, 5]
_ROUNDING = 0.02

# Arguments that models pass to attention, and that our op applies or that do not change its result.
_APPLIED = {"scaling", "sliding_window", "softcap", "s_aux"}
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_router_logits", "is_causal"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class AttentionLayer(NamedTuple):
    module: nn.Module
    kv_heads: int
    head_dim: int
    window: int


def unsupported_features(config: Any) -> list[str]:
    """What the config alone gives away."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Some models give each kind of layer its own parameters.
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    layers = set(getattr(config, "layer_types", None) or ())
    present = {
        "an encoder": config.is_encoder_decoder,
        "quantized weights": getattr(config, "quantization_config", None),
        "latent attention": getattr(config, "kv_lora_rank", None),
        "ALiBi": getattr(config, "alibi", None),
        "state-space layers": any(
            getattr(config, name, None)
            for name in ("state_size", "mamba_d_state", "ssm_state_size")
        ),
        "layers that share a KV cache": getattr(config, "num_kv_shared_layers", None),
    }
    return [
        *(feature for feature, value in present.items() if value),
        *(f"{kind} layers" for kind in sorted(layers - {"full_attention", "sliding_attention"})),
        *(
            f"{rope['rope_type']} RoPE, which depends on the longest request in the batch"
            for rope in ropes
            if rope.get("rope_type") in ("dynamic", "longrope") or rope.get("long_mscale")
        ),
    ]


def attention_layers(model: Any, seen: Observation) -> list[AttentionLayer]:
    """`seen` is a run of TOKENS at positions 0 and 1."""
    config, calls = model.config, seen.attention
    if not len({call.module for call in calls}) == len(calls) == config.num_hidden_layers:
        raise ValueError("its layers do not each call transformers' attention interface once")
    _check_rows_stand_alone(model, seen)
    counts = [getattr(config, name, None) for name in _EXPERT_COUNTS]
    if any(n not in (None, 0, 1) for n in counts) and not any(map(is_experts, model.modules())):
        raise ValueError("its experts do not go through transformers' experts interface")
    if asked := {need: None for call in calls for need in _unmet_needs(call, config)}:
        raise ValueError(f"its attention needs what is not supported: {', '.join(asked)}")
    length = getattr(config, "max_position_embeddings", None) or 2**17
    by_mask = {id(call.mask): call.mask for call in calls}
    windows = {key: _window(mask.rule, min(length, 2**20)) for key, mask in by_mask.items()}
    return [
        AttentionLayer(c.module, c.k.shape[1], c.k.shape[3], windows[id(c.mask)]) for c in calls
    ]


def _check_rows_stand_alone(model: Any, seen: Observation) -> None:
    """Neighbouring rows belong to different requests, so only attention may look across them."""
    other = observe(model, [TOKENS[0] + 1, TOKENS[1]], [0, 1])
    if not torch.allclose(seen.hidden[1], other.hidden[1], rtol=0, atol=0, equal_nan=True):
        raise ValueError("it mixes tokens outside attention, as state-space layers do")

    def queries(run: Observation) -> Tensor:
        """Of the first layers only, before rounding has had time to grow."""
        return torch.cat(
            [call.q[0].transpose(0, 1).flatten(1) for call in run.attention[:2]], 1
        ).float()

    expected = queries(seen)
    swapped, own = observe(model, TOKENS[::-1], [1, 0]), observe(model, TOKENS, None)
    for actual in (queries(swapped).flip(0), queries(own)):
        if (actual - expected).norm() > _ROUNDING * expected.norm():
            raise ValueError("it does not take each row's position, from 0, out of position_ids")


def _unmet_needs(call: AttentionCall, config: Any) -> list[str]:
    module, _, k, v, mask, options = call
    given = {name for name, value in options.items() if isinstance(value, Tensor) or value}
    needs = {
        "a mask of its own": not hasattr(mask, "rule"),
        "non-causal attention": not options.get("is_causal", getattr(module, "is_causal", True)),
        "values of another size than keys": k.shape != v.shape,
        "the soft-capping in its config, which does not reach its attention": (
            getattr(config, "attn_logit_softcapping", None) and "softcap" not in given
        ),
    }
    return [*sorted(given - _APPLIED - _HARMLESS), *(need for need, is_ in needs.items() if is_)]


def _window(rule: Any, length: int) -> int:
    """The mask is the law: some models pass attention no window, though their mask has one."""
    keys, zero = torch.arange(length), torch.tensor(0)
    window = int(rule(zero, zero, keys[-1], keys).sum())
    for query in {0, 1, min(window, length - 1), length // 3, length - 2, length - 1}:
        expected = (keys <= query) & (keys > query - window)
        if not torch.equal(rule(zero, zero, keys[query], keys), expected):
            raise ValueError("its attention mask is neither causal nor a sliding window")
    return 0 if window == length else window
