"""Builds the text model that a config describes."""

import copy

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ...api.config import EngineConfig
from ...errors import UnsupportedModelError
from . import internals
from .attention import IMPLEMENTATION
from .config import hub_options, key_mapping, load_hf_config, loading
from .experts import is_experts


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
    return model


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
