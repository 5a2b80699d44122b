"""Decides where each of a model's weights comes from: its files, a quantiser, or random numbers."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...api.config import EngineConfig
from ...errors import UnsupportedModelError
from ...kv_cache.spec import KVScales
from ..formats import WeightFormat
from ..formats.methods import Method
from .checkpoint import Checkpoint, open_checkpoint
from .config import loading
from .kv_scales import read_kv_scales
from .multimodal import is_multimodal, text_key_mapping
from .quantization_config import quantization_of
from .quantize import quantize_weights
from .task import check_task

logger = logging.getLogger(__name__)


class ModelWeights(NamedTuple):
    """What a model is to be filled with. No weight has been read yet."""

    weights: Mapping[str, WeightFormat]
    """By the name of the parameter or buffer. The model itself makes up any others."""
    kv_scales: Mapping[str, KVScales] = {}
    saved: Mapping[str, Tensor] = {}
    """Every tensor of the checkpoint, if that was opened. A tower's are among them."""


def reads_checkpoint(config: EngineConfig, device: torch.device) -> bool:
    """Whether a model's weights come from its files. Dummy ones, and shapes alone, need none."""
    return config.load_format != "dummy" and device.type != "meta"


def is_quantized(config: EngineConfig, hf_config: PreTrainedConfig) -> bool:
    """Whether it is so in its files, or will be as it loads."""
    return bool(config.quantization or getattr(hf_config, "quantization_config", None))


def find_weights(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    model: PreTrainedModel,
    device: torch.device,
    check_fit: Callable[[Mapping[str, WeightFormat]], None],
) -> ModelWeights:
    """`check_fit` refuses a checkpoint's weights if they are not the model's."""
    method = _method_of(config, hf_config)
    # Only a quantised checkpoint's own tensors tell their forms, so even shapes alone need those.
    if not (reads_checkpoint(config, device) or (method and config.load_format != "dummy")):
        has_forms = is_quantized(config, hf_config)
        return ModelWeights(
            quantize_weights(config, method, model, None, device) if has_forms else {}
        )
    what = f"the model {config.model!r}"
    with loading(what):
        checkpoint = open_checkpoint(config, model, text_key_mapping(hf_config), method, device)
    check_task(config, hf_config, model, checkpoint)
    with loading(what):
        check_fit(checkpoint.weights)
        kv_scales = _kv_scales(config, checkpoint)
    _log_what_is_left(checkpoint, hf_config)
    weights = checkpoint.weights
    if config.quantization and not method:
        weights = {**weights, **quantize_weights(config, None, model, weights, device)}
    return ModelWeights(weights, kv_scales, checkpoint.saved)


def _method_of(config: EngineConfig, hf_config: PreTrainedConfig) -> Method | None:
    parsed = quantization_of(hf_config)
    if parsed is None:
        return None
    if parsed.unknown_fields:
        listed = ", ".join(parsed.unknown_fields)
        logger.warning(
            "these fields of the config are not known, and have no effect: %.400s", listed
        )
    if config.kv_cache_dtype == "fp8" and (reason := parsed.method.kv_cache_refusal):
        message = f"the scales of {config.model!r} are not for an FP8 KV cache: {reason}"
        raise UnsupportedModelError(message, "kv_cache_dtype")
    return parsed.method


def _kv_scales(config: EngineConfig, checkpoint: Checkpoint) -> Mapping[str, KVScales]:
    if config.kv_cache_dtype == "fp8":
        return read_kv_scales(checkpoint.kv_cache_tensors, checkpoint.keys)
    if checkpoint.kv_cache_tensors:
        logger.info("the checkpoint's scales for the KV cache are only for kv_cache_dtype='fp8'")
    return {}


def _log_what_is_left(checkpoint: Checkpoint, hf_config: PreTrainedConfig) -> None:
    if (unused := checkpoint.unused) and not is_multimodal(hf_config):
        logger.warning("the model does not use %d tensors, such as %s", len(unused), min(unused))
    if scales := checkpoint.activation_scales:
        logger.info(
            "%d static scales for activations, such as %s, are not needed: FP8 activations get a "
            "scale for each token, and 4-bit weights run with 16-bit activations",
            len(scales),
            min(scales),
        )
