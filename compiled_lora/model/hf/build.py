"""Builds the text model that a config describes."""

import copy
import logging

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ...api.config import EngineConfig
from ...errors import UnsupportedModelError
from . import internals
from .attention import IMPLEMENTATION
from .config import hub_options, key_mapping, load_hf_config, loading
from .experts import is_experts

logger = logging.getLogger(__name__)

_MULTIMODAL_CONFIG = "multimodal_config"
"""The attribute in which a text model keeps the config of the model that it is a part of."""


def build_skeleton(
    config: EngineConfig, hf_config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    """The text model with shapes and no values, its attention and experts routed to our ops."""
    options: dict[str, object] = {"dtype": dtype, "attn_implementation": IMPLEMENTATION}
    text_config = _text_config(hf_config)
    if config.trust_remote_code and "AutoModelForCausalLM" in getattr(text_config, "auto_map", ()):
        options["code_revision"] = config.revision
    try:
        with torch.device("meta"):
            model: PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
                text_config, trust_remote_code=config.trust_remote_code, **options
            )
    except KeyError as error:
        if error.args != (IMPLEMENTATION,):
            raise
        reason = "it does not use transformers' attention interface"
        raise UnsupportedModelError(f"{config.model!r} cannot be served: {reason}") from None
    except (OSError, ValueError) as error:
        raise UnsupportedModelError(f"cannot load the model {config.model!r}: {error}") from error
    if any(map(is_experts, model.modules())):
        internals.set_experts_implementation(model.config, IMPLEMENTATION)
    if hf_config is not hf_config.get_text_config():
        setattr(model, _MULTIMODAL_CONFIG, hf_config)
    return model


def build_multimodal_skeleton(text_model: PreTrainedModel) -> PreTrainedModel | None:
    """The model with towers that this one is a part of, if any, with shapes and no values.

    Not while steps run: transformers changes the process's default dtype as it builds.
    """
    hf_config = getattr(text_model, _MULTIMODAL_CONFIG, None)
    if hf_config is None:
        return None
    try:
        with torch.device("meta"):
            whole: PreTrainedModel = transformers.AutoModelForMultimodalLM.from_config(
                copy.deepcopy(hf_config), trust_remote_code=False, attn_implementation="eager"
            )
    except Exception as error:  # a tower may need anything, and text needs no tower
        logger.warning(
            "adapters with tensors for this model's towers will be refused: %.200r", error
        )
        return None
    return whole


def load_reference_model(
    config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """The text model as transformers itself loads and runs it, to check ours against."""
    hf_config = load_hf_config(config)
    with loading(f"the model {config.model!r}"):
        model: PreTrainedModel = transformers.AutoModelForCausalLM.from_pretrained(
            config.model,
            config=_text_config(hf_config),
            key_mapping=key_mapping(hf_config),
            dtype=dtype,
            attn_implementation="eager",  # the only one that has every feature
            **hub_options(config),
        )
    torch.nn.Module.to(model, device)
    return model.requires_grad_(False)


def _text_config(hf_config: PreTrainedConfig) -> PreTrainedConfig:
    text_config = copy.deepcopy(hf_config.get_text_config())
    if hasattr(hf_config, "tie_word_embeddings"):
        text_config.tie_word_embeddings = hf_config.tie_word_embeddings
    # A setting for training, which would make the model return and score its routers' logits.
    if getattr(text_config, "output_router_logits", False):
        text_config.output_router_logits = False
    return text_config
