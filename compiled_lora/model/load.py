"""Reads a model's config, weights and tokenizer, and refuses models that we would get wrong."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..config import DTYPES, EngineConfig
from ..host import available_memory, gib
from .attention import IMPLEMENTATION
from .experts import is_experts
from .support import unsupported_features

# Where multimodal checkpoints keep their text model, before transformers 5 and since.
_TEXT_MODEL_KEYS = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
}


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error


@contextlib.contextmanager
def seeded(config: EngineConfig, device: torch.device) -> Iterator[None]:
    """For making random weights on the device."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(config.seed)
        yield


def _source(config: EngineConfig) -> dict[str, Any]:
    return {"revision": config.revision, "trust_remote_code": config.trust_remote_code}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdigit()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {name!r}, but torch sees {count} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_dtype(name: str, model_config: Any, device: torch.device) -> torch.dtype:
    dtype: torch.dtype = torch.float32
    if name != "auto":
        dtype = getattr(torch, DTYPES[name])
    elif device.type == "cuda" and model_config.dtype in (torch.bfloat16, torch.float16):
        dtype = model_config.dtype
    return dtype


def load_config(config: EngineConfig) -> Any:
    """The checkpoint's config, which for a multimodal one holds the text model's."""
    with reading(f"the model {config.model!r}"):
        try:
            model_config = transformers.AutoConfig.from_pretrained(config.model, **_source(config))
        except (OSError, ValueError) as error:
            raise ValueError(_why_no_config(config.model, error)) from error
    configs = (model_config, model_config.get_text_config())
    if features := {feature: None for part in configs for feature in unsupported_features(part)}:
        raise ValueError(f"{config.model!r} uses what is not supported: {', '.join(features)}")
    return model_config


def _why_no_config(name: str, error: Exception) -> str:
    folder, cause = Path(name), str(error).strip().partition("\n")[0]
    if not os.path.isdir(folder) and isinstance(error, OSError):  # noqa: PTH112 (any name will do)
        return (
            "there is no such folder, and the Hub gave no model of that name: check the name, "
            f"and set HF_TOKEN if the model is gated ({cause})"
        )
    if (folder / "config.json").exists() or not folder.is_dir():
        return str(error)
    if (folder / "adapter_config.json").exists():
        return "it is an adapter: name its base model, and pass this with --lora-modules"
    return "the folder has no config.json"


def check_room(model: Any) -> None:
    """For the CPU, where memory that is not there is granted, and the process then killed."""
    if (size := sum(p.nbytes for p in model.parameters())) > (room := available_memory()):
        raise ValueError(
            f"there is too little memory: the weights take {gib(size)} in {model.dtype}, and "
            f"{gib(room)} is free: choose a smaller model or a 16-bit dtype"
        )


def load_model(
    config: EngineConfig, model_config: Any, device: torch.device, dtype: torch.dtype
) -> Any:
    if device.type == "cpu":
        check_room(load_hollow(config, model_config, dtype))
    try:
        model = _load(config, model_config, device, dtype, IMPLEMENTATION)
    except KeyError as error:
        if error.args != (IMPLEMENTATION,):
            raise
        reason = "it does not use transformers' attention interface"
        raise ValueError(f"{config.model!r} cannot be served: {reason}") from None
    if any(map(is_experts, model.modules())):
        model.config._experts_implementation = IMPLEMENTATION
    return model


def load_hollow(config: EngineConfig, model_config: Any, dtype: torch.dtype) -> Any:
    """Its parameters have shapes and no values."""
    dummy = dataclasses.replace(config, load_format="dummy")
    return load_model(dummy, model_config, torch.device("meta"), dtype)


def _load(
    config: EngineConfig,
    model_config: Any,
    device: torch.device,
    dtype: torch.dtype,
    attention: str,
) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    options = {"dtype": dtype, "attn_implementation": attention}
    whole, model_config = model_config, copy.deepcopy(model_config.get_text_config())
    is_multimodal = whole is not whole.get_text_config()
    if is_multimodal and hasattr(whole, "tie_word_embeddings"):
        model_config.tie_word_embeddings = whole.tie_word_embeddings
    # A setting for training, which would make the model return and score its routers' logits.
    if getattr(model_config, "output_router_logits", False):
        model_config.output_router_logits = False
    with reading(f"the model {config.model!r}"):
        if config.load_format == "dummy":
            with seeded(config, device):
                remote = config.trust_remote_code
                model = auto.from_config(model_config, trust_remote_code=remote, **options)
        else:
            model, report = auto.from_pretrained(
                config.model,
                config=model_config,
                output_loading_info=True,
                key_mapping=key_mapping(whole),
                **options,
                **_source(config),
            )
            refuse_missing(report["missing_keys"])
    return model.to(device).eval().requires_grad_(False)


def key_mapping(model_config: Any) -> dict[str, str] | None:
    return None if model_config is model_config.get_text_config() else _TEXT_MODEL_KEYS


def refuse_missing(names: Collection[str]) -> None:
    if names:
        raise ValueError(f"it lacks {len(names)} weights, such as {min(names)}")


def load_reference(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """The text model as transformers itself runs it. Only its eager attention has every feature."""
    return _load(config, load_config(config), device, dtype, "eager")


def load_tokenizer(config: EngineConfig) -> Any:
    name = config.tokenizer or config.model
    source = _source(config) | ({"revision": None} if config.tokenizer else {})
    with reading(f"the tokenizer of {name!r} (skip_tokenizer_init=True does without one)"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **source)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it is not backed by the `tokenizers` library")
        # Given no files, transformers builds some tokenizers with special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    return tokenizer


def eos_tokens(model: Any) -> frozenset[int]:
    value = getattr(model.generation_config, "eos_token_id", None)
    return frozenset([value] if isinstance(value, int) else value or ())
