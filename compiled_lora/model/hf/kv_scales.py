"""Reads the scales that a checkpoint has for an FP8 KV cache."""

import math
from collections.abc import Mapping

from torch import Tensor

from ...errors import ConfigError, UnsupportedModelError
from ...kv_cache.spec import KVScales
from .quantized_keys import KV_CACHE_KEY


def read_kv_scales(tensors: Mapping[str, Tensor], keys: Mapping[str, str]) -> dict[str, KVScales]:
    """The scales by the model's name for each attention module.

    `keys` go from the model's weights to the files' keys, and so show which module is which.
    """
    names = {_grandparent(key): _grandparent(name) for name, key in keys.items()}
    found: dict[str, dict[str, float]] = {}
    for key, tensor in tensors.items():
        match = KV_CACHE_KEY.fullmatch(key)
        assert match
        attention, part = match["attention"], match["part"]
        if attention not in names:  # of a tower, or of a layer that predicts further tokens
            continue
        if part.endswith("zero_point") and not tensor.float().any():
            continue
        if not part.endswith("_scale") or "global" in part or tensor.numel() != 1:
            raise UnsupportedModelError(
                f"an FP8 KV cache takes one scale for a layer's keys and one for its values, and "
                f"{key} is not such a scale",
                "kv_cache_dtype",
            )
        if not 0 < (scale := tensor.float().item()) < math.inf:
            raise ConfigError(f"{key} is {scale}, and a scale must be positive", "kv_cache_dtype")
        # The oldest checkpoints have one kv_scale for both.
        found.setdefault(attention, {}).update(dict.fromkeys(part.partition("_")[0], scale))
    for attention, scales in found.items():
        if len(scales) == 1:
            message = f"{attention} has a scale for its keys or for its values, but not for both"
            raise ConfigError(message, "kv_cache_dtype")
    return {names[attention]: KVScales(own["k"], own["v"]) for attention, own in found.items()}


def _grandparent(name: str) -> str:
    """Of a projection's weight, that is its attention module."""
    return name.rsplit(".", 2)[0]
