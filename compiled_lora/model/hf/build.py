"""Builds the text model that a config describes."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ...api.config import EngineConfig
from ...errors import UnsupportedModelError
from ..weight_loader import WeightLoader
from . import internals
from .attention import IMPLEMENTATION
from .config import hub_options, load_hf_config, loading
from .experts import is_experts
from .multimodal import (
    TextOnlyModel,
    WholeModel,
    build_whole_model,
    set_whole_model,
    text_key_mapping,
)
from .quantization_config import remove_quantization
from .weights import find_weights, is_quantized


def build_skeleton(
    config: EngineConfig, hf_config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    """The text model with shapes and no values, its attention and experts routed to our ops."""
    options: dict[str, object] = {"dtype": dtype, "attn_implementation": IMPLEMENTATION}
    text_config = _text_config(hf_config)
    whole = build_whole_model(hf_config)
    has_own_class = type(text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    try:
        model = _without_values(config, text_config, None if has_own_class else whole, options)
    except KeyError as error:
        if error.args != (IMPLEMENTATION,):
            raise
        reason = "it does not use transformers' attention interface"
        raise UnsupportedModelError(f"{config.model!r} cannot be served: {reason}") from None
    except (OSError, ValueError) as error:
        raise UnsupportedModelError(f"cannot load the model {config.model!r}: {error}") from error
    if any(map(is_experts, model.modules())):
        internals.set_experts_implementation(model.config, IMPLEMENTATION)
    set_whole_model(model, whole)
    return model


def load_reference_model(
    config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """The text model as transformers itself loads and runs it, to check ours against.

    Quantised weights, by the checkpoint or by the setting, are dequantised.
    """
    hf_config = load_hf_config(config)
    if is_quantized(config, hf_config):
        return _dequantized_model(config, hf_config, device, dtype)
    text_config = _text_config(hf_config)
    # Eager attention is the only kind that has every feature.
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "eager"}
    options |= hub_options(config)
    model: PreTrainedModel
    with loading(f"the model {config.model!r}"):
        if build_whole_model(hf_config) is None:
            model = _auto_class(text_config).from_pretrained(
                config.model, config=text_config, key_mapping=text_key_mapping(hf_config), **options
            )
        else:
            auto = transformers.AutoModelForMultimodalLM
            whole = WholeModel.of(auto.from_pretrained(config.model, config=hf_config, **options))
            with torch.device("meta"):
                model = TextOnlyModel(text_config, whole).train(False)
            model.model = whole.model.get_submodule(whole.body_name)
            model.lm_head = whole.model.get_submodule(whole.head_name)
    torch.nn.Module.to(model, device)
    return model.requires_grad_(False)


def _dequantized_model(
    config: EngineConfig, hf_config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """transformers would need each format's library, so it is our loader that fills this one."""
    options = {"dtype": dtype, "attn_implementation": "eager"}
    model = _without_values(config, _text_config(hf_config), build_whole_model(hf_config), options)
    loader = WeightLoader(model, device, dequantizes=True)
    found = find_weights(config, hf_config, model, device, loader.check_fit)
    loader.fill(found.weights, config.seed)
    return model


def _without_values(
    config: EngineConfig,
    text_config: PreTrainedConfig,
    whole: WholeModel | None,
    options: Mapping[str, object],
) -> PreTrainedModel:
    """The text model on the meta device: made of the parts of `whole`, or else in its own class."""
    with torch.device("meta"):
        if whole:
            return internals.from_config(TextOnlyModel, text_config, whole=whole, **options)
        remote_classes = getattr(text_config, "auto_map", ())
        if config.trust_remote_code and "AutoModelForCausalLM" in remote_classes:
            options = {**options, "code_revision": config.revision}
        model: PreTrainedModel = _auto_class(text_config).from_config(  # type: ignore[no-untyped-call]
            text_config, trust_remote_code=config.trust_remote_code, **options
        )
    return model


def _auto_class(
    text_config: PreTrainedConfig,
) -> type[transformers.AutoModelForCausalLM | transformers.AutoModelForMultimodalLM]:
    """transformers lists a few text models, such as Mistral 4, only among the multimodal ones."""
    kind = type(text_config)
    is_misfiled = kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    )
    return (
        transformers.AutoModelForMultimodalLM if is_misfiled else transformers.AutoModelForCausalLM
    )


def _text_config(hf_config: PreTrainedConfig) -> PreTrainedConfig:
    text_config = copy.deepcopy(hf_config.get_text_config())
    remove_quantization(text_config)
    if hasattr(hf_config, "tie_word_embeddings"):
        text_config.tie_word_embeddings = hf_config.tie_word_embeddings
    return text_config
