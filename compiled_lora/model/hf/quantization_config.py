"""Finds how a checkpoint says that it is quantised, and checks the `quantization` setting by it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Final

import torch
from transformers import PreTrainedConfig
from transformers.utils.hub import cached_file

from ...api.config import QUANTIZATIONS_AT_LOAD, EngineConfig
from ...errors import ConfigError, UserError
from ..formats.methods import Method, ParsedConfig, parse_quantization_config
from ..formats.schemes import Fp8

_FIELDS: Final = ("quantization_config", "compression_config")
"""The second is from early releases of compressed-tensors."""
_MODELOPT_FILE: Final = "hf_quant_config.json"


def resolve_quantization(config: EngineConfig, hf_config: PreTrainedConfig) -> None:
    """Make it `hf_config.quantization_config`, wherever it was saved, or else refuse it."""
    try:
        if values := _find(config, hf_config):
            hf_config.quantization_config = values
            _give_dtype(hf_config)
        parsed = quantization_of(hf_config)
    except UserError as error:
        raise type(error)(f"cannot load the model {config.model!r}: {error}", "model") from error
    _check_setting(config, parsed.method if parsed else None)


def quantization_of(hf_config: PreTrainedConfig) -> ParsedConfig | None:
    """That of a config which has been resolved, or None if its checkpoint is not quantised."""
    if not (values := getattr(hf_config, "quantization_config", None)):
        return None
    assert isinstance(hf_config.dtype, torch.dtype)
    return parse_quantization_config(values, hf_config.dtype)


def remove_quantization(hf_config: PreTrainedConfig) -> None:
    """Make it a config of plain linears, as transformers and PEFT are to see ours."""
    for name in _FIELDS:
        vars(hf_config).pop(name, None)


def _find(config: EngineConfig, hf_config: PreTrainedConfig) -> object:
    configs = (hf_config, hf_config.get_text_config())
    given = (getattr(own, name, None) for name in _FIELDS for own in configs)
    values = next(filter(None, given), None)
    is_pointer = (
        isinstance(values, Mapping)
        and "modelopt" in (values.get("quant_method"), values.get("quant_library"))
        and values.keys().isdisjoint({"quant_algo", "quantization"})
    )
    return (_read_modelopt_file(config) or values) if values is None or is_pointer else values


def _read_modelopt_file(config: EngineConfig) -> object:
    try:
        path = cached_file(
            config.model, _MODELOPT_FILE, revision=config.revision, cache_dir=config.download_dir
        )
    except OSError:  # most models have no such file
        return None
    try:
        return path and json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"its {_MODELOPT_FILE} cannot be read: {error}") from error


def _give_dtype(hf_config: PreTrainedConfig) -> None:
    """Some configs give none, as gpt-oss's, or their weights' own. All were made for 16 bits."""
    stated = (hf_config.dtype, hf_config.get_text_config().dtype)
    usable = (d for d in stated if isinstance(d, torch.dtype) and d.is_floating_point)
    hf_config.dtype = next((dtype for dtype in usable if dtype.itemsize > 1), torch.bfloat16)


def _check_setting(config: EngineConfig, method: Method | None) -> None:
    asked = config.quantization
    if asked is None:
        return
    if method is None:
        if asked in QUANTIZATIONS_AT_LOAD:
            return
        at_load = " and ".join(map(repr, QUANTIZATIONS_AT_LOAD))
        reason = f"is not quantised, and only {at_load} quantise a model as it loads"
    else:
        is_fp8 = {type(scheme) for scheme in method.schemes()} == {Fp8}
        if asked in method.names or (asked == "fp8" and is_fp8):
            return
        reason = f"is quantised already, by {method.names[0]!r}: leave the setting out"
    raise ConfigError(f"quantization is {asked!r}, but {config.model!r} {reason}", "quantization")
