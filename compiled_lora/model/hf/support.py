"""Refuses, by the name of the feature, each model that we would get wrong."""

from typing import Final

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import UnsupportedModelError
from ...ops.layout import MAX_HEAD_SIZE
from .attention import AttentionCall
from .observe import Observation, observe, rule_of
from .rope import check_rope

PROBE_TOKENS: Final = [3, 5]
_ROUNDING = 0.02

# Arguments that models pass to attention, and that our op applies or that do not change its result.
_APPLIED = {"scaling", "sliding_window", "softcap", "s_aux"}
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_router_logits", "is_causal"}


def unsupported_features(config: PreTrainedConfig) -> list[str]:
    """What we lack that no run could show. All else is decided by what the layers do."""
    return ["an encoder"] if config.is_encoder_decoder else []


def unusual_layers(config: PreTrainedConfig) -> list[str]:
    """The config's names for its layers other than plain attention, to go with a refusal."""
    kinds = {*(getattr(config, "layer_types", None) or ())}
    return sorted(kinds - {"full_attention", "sliding_attention"})


def check_behaviour(model: PreTrainedModel, seen: Observation) -> None:
    """Refuse what only a run shows. `seen` is a run of PROBE_TOKENS at positions 0 and 1."""
    calls = seen.attention_calls
    if len({call.module for call in calls}) != len(calls):
        raise UnsupportedModelError("it runs one attention layer several times")
    if not (calls or seen.states):
        raise UnsupportedModelError("it does not use transformers' attention interface")
    if needs := [need for call in calls for need in _unmet_needs(call, model.config)]:
        listed = ", ".join(dict.fromkeys(needs))
        raise UnsupportedModelError(f"its attention needs what is not supported: {listed}")
    if seen.picks_top_k and not seen.routings:
        raise UnsupportedModelError("its experts do not go through transformers' experts interface")
    _check_rows_are_independent(model, seen)
    check_rope(model)
    if calls:
        _check_positions(model, seen)


def _check_rows_are_independent(model: PreTrainedModel, seen: Observation) -> None:
    """Neighbouring rows belong to different requests, so only our ops may look across them."""
    first, second = PROBE_TOKENS
    other = observe(model, [first + 1, second], [0, 1])
    second_rows = (seen.hidden_states[1], other.hidden_states[1])
    if not torch.allclose(*second_rows, rtol=0, atol=0, equal_nan=True):
        raise UnsupportedModelError(
            "it mixes tokens by other means than transformers' attention interface, its causal "
            "convolution, its gated delta rule and its Mamba2 scan"
        )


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
        f"heads wider than {MAX_HEAD_SIZE}": max(call.key.shape[-1], call.value.shape[-1])
        > MAX_HEAD_SIZE,
        "more or fewer keys than tokens": call.key.shape[2] != len(PROBE_TOKENS),
        "the soft-capping in its config, which does not reach its attention": (
            getattr(config, "attn_logit_softcapping", None) and "softcap" not in given
        ),
    }
    return [*sorted(given - _APPLIED - _HARMLESS), *(need for need, has in needs.items() if has)]
