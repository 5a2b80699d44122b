"""Refuses, by the name of the feature, each model that we would get wrong."""

from typing import Final

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import UnsupportedModelError
from .attention import AttentionCall
from .experts import is_experts
from .observe import Observation, observe, rule_of

PROBE_TOKENS: Final = [3, 5]
_ROUNDING = 0.02

# Arguments that models pass to attention, and that our op applies or that do not change its result.
_APPLIED = {"scaling", "sliding_window", "softcap", "s_aux"}
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_router_logits", "is_causal"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def unsupported_features(config: PreTrainedConfig) -> list[str]:
    """The features that we lack and that a config alone gives away."""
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


def check_behaviour(model: PreTrainedModel, seen: Observation) -> None:
    """Refuse what only a run shows. `seen` is a run of PROBE_TOKENS at positions 0 and 1."""
    config = model.config
    calls = seen.attention_calls
    if not len({call.module for call in calls}) == len(calls) == config.num_hidden_layers:
        reason = "its layers do not each call transformers' attention interface once"
        raise UnsupportedModelError(reason)
    _check_rows_are_independent(model, seen)
    _check_positions(model, seen)
    has_experts = any(getattr(config, name, None) not in (None, 0, 1) for name in _EXPERT_COUNTS)
    if has_experts and not any(map(is_experts, model.modules())):
        raise UnsupportedModelError("its experts do not go through transformers' experts interface")
    if needs := [need for call in calls for need in _unmet_needs(call, config)]:
        listed = ", ".join(dict.fromkeys(needs))
        raise UnsupportedModelError(f"its attention needs what is not supported: {listed}")


def _check_rows_are_independent(model: PreTrainedModel, seen: Observation) -> None:
    """Neighbouring rows belong to different requests, so only attention may look across them."""
    first, second = PROBE_TOKENS
    other = observe(model, [first + 1, second], [0, 1])
    second_rows = (seen.hidden_states[1], other.hidden_states[1])
    if not torch.allclose(*second_rows, rtol=0, atol=0, equal_nan=True):
        raise UnsupportedModelError("it mixes tokens outside attention, as state-space layers do")


def _check_positions(model: PreTrainedModel, seen: Observation) -> None:
    """A row's place in the step says nothing of its position in its request."""
    expected = _early_queries(seen)
    swapped = _early_queries(observe(model, PROBE_TOKENS[::-1], [1, 0])).flip(0)
    by_default = _early_queries(observe(model, PROBE_TOKENS, None))
    for actual in (swapped, by_default):
        if (actual - expected).norm() > _ROUNDING * expected.norm():
            reason = "it does not take each row's position, from 0, out of position_ids"
            raise UnsupportedModelError(reason)


def _early_queries(seen: Observation) -> Tensor:
    """Each row's queries in the first layers, before rounding has had time to grow."""
    queries = [call.query[0].transpose(0, 1).flatten(1) for call in seen.attention_calls[:2]]
    return torch.cat(queries, dim=1).float()


def _unmet_needs(call: AttentionCall, config: PreTrainedConfig) -> list[str]:
    given = {name for name, value in call.options.items() if isinstance(value, Tensor) or value}
    is_causal = call.options.get("is_causal", getattr(call.module, "is_causal", True))
    needs = {
        "a mask of its own": rule_of(call.mask) is None,
        "non-causal attention": not is_causal,
        "values of another size than keys": call.key.shape != call.value.shape,
        "the soft-capping in its config, which does not reach its attention": (
            getattr(config, "attn_logit_softcapping", None) and "softcap" not in given
        ),
    }
    return [*sorted(given - _APPLIED - _HARMLESS), *(need for need, has in needs.items() if has)]
