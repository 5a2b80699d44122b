"""Reads an EAGLE-3 head in any of its published forms, and checks it against its target."""

from typing import Any

import torch
import transformers
from torch import nn

from ..config import EngineConfig
from . import load
from .attention import IMPLEMENTATION
from .eagle import Eagle3
from .support import unsupported_features

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_VARIANTS = ("norm_output", "fc_norm", "norm_before_fc", "parallel_drafting")
_KEYS = {
    r"^(midlayer|layers\.0)\.": "model.layers.0.",
    r"^embed_tokens\.": "model.embed_tokens.",
    r"^norm\.": "lm_head.norm.",
}
_Head: Any = Eagle3
_EMBEDDING = "model.embed_tokens.weight"
_REDUNDANT = {"t2d"}
"""The same mapping as d2t, as a mask over the target's vocabulary."""


def load_config(config: EngineConfig, target: Any) -> Any:
    """Whatever its model_type, a head is a Llama layer."""
    with load.reading(f"the EAGLE-3 head {config.model!r}"):
        saved, _ = transformers.LlamaConfig.get_config_dict(config.model, revision=config.revision)
        if "hidden_size" not in (saved.get("transformer_layer_config") or saved):
            raise ValueError("it has no config.json that gives a hidden_size")
    # The `speculators` library nests the layer's config, and has another default.
    nested = saved.get("transformer_layer_config")
    layer = {name: value for name, value in (nested or saved).items() if name != "model_type"}
    own = {
        "draft_vocab_size": saved.get("draft_vocab_size") or layer.get("vocab_size"),
        "target_hidden_size": saved.get("target_hidden_size") or layer.get("hidden_size"),
        "norm_before_residual": bool(saved.get("norm_before_residual", nested)),
        "tapped_layers": _tapped_layers(saved, target.num_hidden_layers),
    }
    # Heads keep these from their target's config, where they mean something else.
    ours = {"num_hidden_layers": 1, "tie_word_embeddings": False, "layer_types": None}
    head = transformers.LlamaConfig.from_dict(layer | own | ours)
    options = saved | (saved.get("eagle_config") or {})
    reasons = [f"it uses {name}, which is not supported" for name in _VARIANTS if options.get(name)]
    reasons += (f"it uses {what}, which is not supported" for what in unsupported_features(head))
    for name, theirs in (("target_hidden_size", "hidden_size"), ("vocab_size", "vocab_size")):
        if (size := getattr(head, name)) != (expected := getattr(target, theirs)):
            reasons.append(f"it is for a {theirs} of {size}, and the target's is {expected}")
    if not all(index in range(target.num_hidden_layers) for index in head.tapped_layers):
        reasons.append(
            f"it reads the inputs of layers {head.tapped_layers}, "
            f"and the target has {target.num_hidden_layers} layers"
        )
    if reasons:
        raise ValueError(f"the EAGLE-3 head {config.model!r} does not fit: {'; '.join(reasons)}")
    return head


def _tapped_layers(saved: dict[str, Any], layers: int) -> list[int]:
    """The layers whose inputs the head reads. SpecForge names the layers before those."""
    if outputs := (saved.get("eagle_config") or {}).get(_LAYER_IDS):
        return sorted(index + 1 for index in outputs)
    return sorted(saved.get(_LAYER_IDS) or (2, layers // 2, layers - 3))


def load_model(config: EngineConfig, head_config: Any, target: Any) -> Any:
    options = {"dtype": target.dtype, "attn_implementation": IMPLEMENTATION}
    shared = target.get_input_embeddings().weight
    can_share = shared.shape[1] == head_config.hidden_size
    with load.reading(f"the EAGLE-3 head {config.model!r}"):
        if config.load_format == "dummy":
            with load.seeded(config, target.device):
                model, missing = _Head._from_config(head_config, **options), {_EMBEDDING}
        else:
            model, missing = _read(config, head_config, options, can_share)
    if _EMBEDDING in missing and can_share:
        # Another parameter over the same memory, since adapters attach to the target's.
        model.model.embed_tokens.weight = nn.Parameter(shared.data)
    return model.to(target.device).eval().requires_grad_(False)


def _read(
    config: EngineConfig, head_config: Any, options: dict[str, Any], can_share: bool
) -> tuple[Any, set[str]]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report would call a sound head incomplete
    try:
        model, report = _Head.from_pretrained(
            config.model,
            config=head_config,
            revision=config.revision,
            key_mapping=_KEYS,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing, optional = set(report["missing_keys"]), {_EMBEDDING} if can_share else set()
    if head_config.draft_vocab_size == head_config.vocab_size:
        optional.add("d2t")
    faults = {
        "lacks": missing - optional,
        "has unknown tensors": set(report["unexpected_keys"]) - _REDUNDANT,
        "has another shape than its config says for": {k for k, *_ in report["mismatched_keys"]},
    }
    if found := [f"it {fault} {', '.join(sorted(keys))}" for fault, keys in faults.items() if keys]:
        raise ValueError("; ".join(found))
    if "d2t" in missing:
        model.d2t.zero_()
    tokens = model.d2t + torch.arange(len(model.d2t))
    if tokens.min() < 0 or tokens.max() >= head_config.vocab_size:
        raise ValueError("its d2t maps to tokens outside the target's vocabulary")
    return model, missing
