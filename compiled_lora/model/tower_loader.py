"""Loads a multimodal checkpoint's tower beside its text model, or says why it cannot be had."""

import copy
import importlib.util
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..api.config import EngineConfig
from ..errors import ConfigError, UnsupportedModelError
from ..utils.imports import missing_extra
from .formats import WeightFormat
from .hf import internals
from .hf.attention import IMPLEMENTATION
from .hf.causal_lm import PreTrainedModel
from .hf.checkpoint import map_files, tower_weights
from .hf.config import PreTrainedConfig, has_vision, load_hf_config
from .hf.multimodal import WholeModel, whole_model_of
from .hf.processor import ImageProcessor
from .hf.quantization_config import quantization_of, remove_quantization
from .hf.tower import Tower, blaming_the_tower
from .hf.tower_attention import use_packed_attention
from .hf.weights import is_quantized, reads_checkpoint
from .weight_loader import WeightLoader

_FOR_SOUND = re.compile("audio|speech")
"""In the name of a part that images do not pass through."""


def load_tower(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    text_model: PreTrainedModel,
    saved: Mapping[str, Tensor],
) -> Tower:
    """The tower, from a checkpoint's `saved` tensors. Raises UnsupportedModelError.

    It goes on the text model's device. The `quantization` setting leaves it as it was saved.
    """
    if not has_vision(hf_config):
        raise UnsupportedModelError("it has no vision tower")
    if not config.max_images:
        raise UnsupportedModelError(
            "language_model_only or limit_mm_per_prompt has left its tower out"
        )
    skeleton = whole_model_of(text_model)
    if skeleton is None:
        raise UnsupportedModelError("transformers cannot build its tower apart from its text model")
    if type(skeleton.model.get_submodule(skeleton.body_name)) is not type(text_model.base_model):
        raise UnsupportedModelError("it reads images with another class than it does text")
    if missing := [name for name in ("PIL", "torchvision") if not importlib.util.find_spec(name)]:
        raise UnsupportedModelError(missing_extra(missing[0], "images"))
    with blaming_the_tower("its processor cannot be loaded"):
        processor = ImageProcessor(config, skeleton.model, text_model.dtype)
    with blaming_the_tower("its tower cannot be built apart from its text model"):
        whole = _without_text_and_sound(skeleton, hf_config, text_model.dtype)
        loader = WeightLoader(whole.model, text_model.device, dequantizes=True)
    weights: Mapping[str, WeightFormat] = {}
    if reads_checkpoint(config, text_model.device):
        try:
            parsed = quantization_of(hf_config)
            method = parsed.method if parsed else None
            weights = tower_weights(saved, whole.model, method, text_model.device)
            loader.check_fit(weights)
        except ConfigError as error:  # as when only the text model was saved
            raise UnsupportedModelError(f"its tower cannot be loaded: {error}") from error
    loader.fill(weights, config.seed)
    use_packed_attention(whole.model, text_model.device, text_model.dtype)
    return Tower(whole, processor, text_model)


def reference_with_tower(config: EngineConfig, reference: PreTrainedModel) -> PreTrainedModel:
    """The multimodal model around what `load_reference_model` gave, with which it shares text."""
    hf_config = load_hf_config(config)
    whole = whole_model_of(reference)
    assert whole is not None
    model = whole.model
    if is_quantized(config, hf_config):  # so transformers has loaded none of it
        saved = map_files(config, reference) if reads_checkpoint(config, reference.device) else {}
        model = load_tower(config, hf_config, reference, saved).model
        model.set_submodule(whole.body_name, reference.base_model)
        model.set_submodule(whole.head_name, reference.get_output_embeddings())
        del model.get_output_embeddings  # it has a head again, which added tokens must resize
        internals.set_attention_implementation(model.config.get_text_config(), "eager")
    torch.nn.Module.to(model, reference.device)
    return model.requires_grad_(False)


def _without_text_and_sound(
    skeleton: WholeModel, hf_config: PreTrainedConfig, dtype: torch.dtype
) -> WholeModel:
    """A multimodal model of its own, with no values, and with only what images pass through."""
    own_config = copy.deepcopy(hf_config)
    remove_quantization(own_config)
    with torch.device("meta"):
        model = internals.from_config(type(skeleton.model), own_config, dtype=dtype)
    # With our attention, transformers builds no masks for the text model.
    internals.set_attention_implementation(model.config.get_text_config(), IMPLEMENTATION)
    parts = [f"{model.base_model_prefix}.{name}" for name, _ in model.base_model.named_children()]
    for name in (skeleton.head_name, skeleton.body_name, *filter(_FOR_SOUND.search, parts)):
        model.set_submodule(name, nn.Identity())
    vars(model)["get_output_embeddings"] = lambda: None  # some would ask their text model
    return skeleton._replace(model=model)
