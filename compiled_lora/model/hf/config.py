"""Reads a model's config."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig as PreTrainedConfig
from transformers import PreTrainedModel

from ...api.config import EngineConfig
from ...errors import ConfigError, UnsupportedModelError, UserError
from . import internals
from .hub import hub_failure
from .overrides import with_overrides
from .quantization_config import resolve_quantization
from .rope import scaled_positions
from .support import unsupported_features

logger = logging.getLogger(__name__)


class HubOptions(TypedDict):
    """What every `from_pretrained` is told."""

    revision: str | None
    cache_dir: str | None
    trust_remote_code: bool


def hub_options(config: EngineConfig) -> HubOptions:
    return {
        "revision": config.revision,
        "cache_dir": config.download_dir,
        "trust_remote_code": config.trust_remote_code,
    }


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Report what transformers raises in the block about a user's files as their ConfigError."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"cannot load {what}: {error}", error.param) from error
    except (OSError, ValueError) as error:
        cause = failure.cause if (failure := hub_failure(error)) else error
        raise ConfigError(f"cannot load {what}: {cause}") from error


def load_hf_config(config: EngineConfig) -> PreTrainedConfig:
    """The checkpoint's config, which for a multimodal one holds the text model's."""
    try:
        hf_config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            config.model, **hub_options(config)
        )
    except (OSError, ValueError, StrictDataclassError) as error:
        cause = _why_no_config(config.model, error)
        raise ConfigError(f"cannot load the model {config.model!r}: {cause}", "model") from error
    if config.hf_overrides:
        hf_config = with_overrides(hf_config, config.hf_overrides)
    # A setting for training, which would make the model return and score its routers' logits.
    if getattr(hf_config.get_text_config(), "output_router_logits", False):
        hf_config.get_text_config().output_router_logits = False
    features = [
        *unsupported_features(hf_config),
        *unsupported_features(hf_config.get_text_config()),
    ]
    if features:
        listed = ", ".join(dict.fromkeys(features))
        raise UnsupportedModelError(f"{config.model!r} uses what is not supported: {listed}")
    resolve_quantization(config, hf_config)
    if Path(config.model, "adapter_config.json").exists():
        logger.warning("%s holds an adapter too, which only a request can apply", config.model)
    return hf_config


def has_vision(hf_config: PreTrainedConfig) -> bool:
    """Whether the checkpoint is of a model that sees images."""
    parts = (name for name in hf_config.sub_configs if getattr(hf_config, name, None))
    return any(re.search("vision|visual|vq", name) for name in parts)


def stated_positions(hf_config: PreTrainedConfig) -> int | None:
    """The model's context length, if its config gives one."""
    stated = getattr(hf_config.get_text_config(), "max_position_embeddings", None)
    return stated if stated and stated > 0 else None


def max_positions(hf_config: PreTrainedConfig) -> int | None:
    """The longest context that may be asked for, which scaled RoPE takes past the stated one."""
    stated = stated_positions(hf_config)
    return stated and max(stated, scaled_positions(hf_config.get_text_config()))


def load_eos_token_ids(
    config: EngineConfig, model: PreTrainedModel, *, from_files: bool
) -> frozenset[int]:
    """The tokens that end an answer: by the checkpoint's files, or else by the model's config."""
    generation_config = getattr(model, "generation_config", None)
    if from_files:
        with loading(f"the generation config of {config.model!r}"):
            generation_config = internals.load_generation_config(
                config.model, config.revision, config.download_dir
            )
    value = getattr(generation_config, "eos_token_id", None)
    return frozenset([value] if isinstance(value, int) else value or ())


def _why_no_config(name: str, error: Exception) -> str:
    if failure := hub_failure(error):
        return f"it is not a folder, and {failure.cause}"
    folder = Path(name)
    if not os.path.isdir(folder) and isinstance(error, OSError):  # noqa: PTH112 (any name will do)
        cause = str(error).strip().partition("\n")[0]
        return (
            "there is no such folder, and the Hub gave no model of that name: check the name, "
            f"and set HF_TOKEN if the model is gated ({cause})"
        )
    if (folder / "config.json").exists() or not folder.is_dir():
        return str(error)
    if (folder / "adapter_config.json").exists():
        return "it is an adapter: name its base model, and pass this with --lora-modules"
    return "the folder has no config.json"
