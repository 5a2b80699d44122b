"""RoPE that transformers rescales by the longest sequence in a batch, which rows must not share."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...errors import UnsupportedModelError


class LongRope(nn.Module):
    """Gives each row the short or the long factors, as transformers would its sequence alone."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.max_short_length: int = rotary.config.rope_parameters[
            "original_max_position_embeddings"
        ]
        self.is_long: Tensor | None = None
        """For each row, while a step runs: transformers hands this module no keywords."""
        self.short = rotary
        self.long = copy.deepcopy(rotary)
        self.long.inv_freq, _ = ROPE_INIT_FUNCTIONS["longrope"](
            rotary.config, rotary.inv_freq.device, seq_len=self.max_short_length + 1
        )
        self.short.rope_type = self.long.rope_type = "default"

    def forward(self, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        short: tuple[Tensor, ...] = self.short(*args, **kwargs)
        if self.is_long is None:
            return short
        pairs = zip(self.long(*args, **kwargs), short, strict=True)
        return tuple(torch.where(self.is_long[:, None] != 0, *pair) for pair in pairs)


def separate_rows(model: nn.Module) -> None:
    """Keep each of a loaded model's rotary embeddings from looking at the longest position."""
    modules = model.named_modules(remove_duplicate=False)
    for name, module, kind in [(name, m, getattr(m, "rope_type", None)) for name, m in modules]:
        # Dynamic scaling starts past max_position_embeddings, which no request reaches.
        if kind == "dynamic":
            module.rope_type = "default"
        elif kind == "longrope":
            model.set_submodule(name, LongRope(module))


def check_rope(model: nn.Module) -> None:
    """Refuse the kinds that `separate_rows` could not reach."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if kinds is None:
            continue
        parameters = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
        by_layer_type = kinds.values() if isinstance(kinds, Mapping) else ()
        if {"dynamic", "longrope"} & {*by_layer_type} or parameters.get("long_mscale"):
            raise UnsupportedModelError("its RoPE depends on the longest request in the batch")


def long_ropes(model: nn.Module) -> Iterator[LongRope]:
    return (module for module in model.modules() if isinstance(module, LongRope))


def scaled_positions(config: PreTrainedConfig) -> int:
    """The length that YaRN or linear scaling stretches a model to, or 0."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear") or not rope.get("factor"):
        return 0
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return int(original * rope["factor"])
