"""Notices an adapter that was trained on a 4-bit base, and is being served on another.

Such an adapter has learnt to make up for its base's rounding. On other weights it is still applied
correctly, so no comparison with PEFT shows the mistake.
"""

import re
from pathlib import Path, PurePath
from typing import Final, NamedTuple

import torch

from ..api.config import EngineConfig
from ..model.formats.methods import parse_quantization_config
from ..model.formats.schemes import Bitsandbytes, Fp8, Scheme
from ..model.hf.config import load_hf_config
from ..utils.strict_json import parse_json

_METHODS_BY_NAME: Final = {
    r"bnb.4bit|nf4": "bitsandbytes",
    r"awq": "awq",
    r"gptq": "gptq",
    r"4.?bit|int4|w4a16|(nv|mx)?fp4": None,
}
"""Words in a model's name that mean 4 bits, each with its `quant_method` if it implies one."""
_EIGHT_BITS: Final = r"8.?bit|int8|w8a\d+"
_PARTLY_QUANTIZED: Final = r"unsloth.bnb.4bit"
"""These leave some layers in 16 bits, so quantising at load does not give their weights."""


class _FourBitFormat(NamedTuple):
    """What is known of a 4-bit model. A field is None if its name does not tell."""

    method: str | None
    schemes: frozenset[Scheme] | None = None

    def may_be(self, other: "_FourBitFormat") -> bool:
        return all(own in (None, theirs) for own, theirs in zip(self, other, strict=True))


_AT_LOAD: Final = _FourBitFormat("bitsandbytes", frozenset([Bitsandbytes("nf4", is_nested=True)]))


def base_mismatch(trained_on: object, config: EngineConfig) -> str | None:
    """What to tell the user, given an adapter's `base_model_name_or_path`; None if nothing."""
    if not isinstance(trained_on, str) or not (trained := _format_named(trained_on)):
        return None
    saved = _format_saved(config)
    # A name can misstate the method, so a copy of the same name is taken to be that model.
    if saved and not trained.schemes and PurePath(trained_on).name.lower() in config.model.lower():
        return None
    served = saved or (_AT_LOAD if config.quantization == "bitsandbytes" else None)
    is_like_at_load = trained.method is not None and trained.may_be(_AT_LOAD)
    is_like_at_load &= not _has_word(trained_on, _PARTLY_QUANTIZED)
    if served and trained.may_be(served) and (saved or is_like_at_load):
        return None
    advice = "pass that as MODEL"
    if is_like_at_load:
        advice += ", or the unquantised model with --quantization bitsandbytes"
    return (
        f"it was trained on the 4-bit base {trained_on!r:.300}, and is being served on other "
        f"weights, where its answers will differ: {advice}"
    )


def _format_named(name: str) -> _FourBitFormat | None:
    """By the config of a folder of that name, or else by the name's last part."""
    try:
        fields = parse_json(Path(name, "config.json").read_bytes())
        if isinstance(fields, dict):
            return _format_of(fields.get("quantization_config"))
    except (OSError, ValueError):  # which includes a format that we do not serve
        pass
    if _has_word(name, _EIGHT_BITS):
        return None
    methods = [method for words, method in _METHODS_BY_NAME.items() if _has_word(name, words)]
    return _FourBitFormat(methods[0]) if methods else None


def _format_saved(config: EngineConfig) -> _FourBitFormat | None:
    return _format_of(getattr(load_hf_config(config), "quantization_config", None))


def _format_of(quantization_config: object) -> _FourBitFormat | None:
    if not quantization_config:
        return None
    method = parse_quantization_config(quantization_config, torch.bfloat16).method
    schemes = frozenset(scheme for scheme in method.schemes() if not isinstance(scheme, Fp8))
    return _FourBitFormat(method.names[0], schemes) if schemes else None


def _has_word(name: str, words: str) -> bool:
    pattern = rf"(?<![a-z0-9])({words})(?![a-z0-9])"
    return re.search(pattern, PurePath(name).name.lower()) is not None
