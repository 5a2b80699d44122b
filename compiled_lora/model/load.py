"""Reads a model's config, weights and tokenizer, and refuses models that we would get wrong."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..config import DTYPES, EngineConfig
from .attention import IMPLEMENTATION


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error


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
    with _reading(f"the model {config.model!r}"):
        model_config = transformers.AutoConfig.from_pretrained(config.model, **_source(config))
    if features := _unsupported_features(model_config):
        raise ValueError(f"{config.model!r} uses what is not supported: {', '.join(features)}")
    return model_config


def _unsupported_features(config: Any) -> list[str]:
    rope = getattr(config, "rope_parameters", None) or {}
    # Some models give each kind of layer its own parameters.
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    layers = set(getattr(config, "layer_types", None) or ())
    present = {
        "an encoder": config.is_encoder_decoder,
        "quantized weights": getattr(config, "quantization_config", None),
        "a multimodal checkpoint": config.get_text_config() is not config,
        "a mixture of experts": any(
            getattr(config, name, None)
            for name in ("num_experts", "num_local_experts", "n_routed_experts")
        ),
        "latent attention": getattr(config, "kv_lora_rank", None),
        "ALiBi": getattr(config, "alibi", None),
    }
    return [
        *(feature for feature, value in present.items() if value),
        *(f"{kind} layers" for kind in sorted(layers - {"full_attention", "sliding_attention"})),
        *(
            f"{rope['rope_type']} RoPE, which depends on the longest request in the batch"
            for rope in ropes
            if rope.get("rope_type") in ("dynamic", "longrope")
        ),
    ]


def load_model(
    config: EngineConfig, model_config: Any, device: torch.device, dtype: torch.dtype
) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    options = {"dtype": dtype, "attn_implementation": IMPLEMENTATION}
    with _reading(f"the model {config.model!r}"):
        if config.load_format == "dummy":
            with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
                torch.manual_seed(config.seed)
                remote = config.trust_remote_code
                model = auto.from_config(model_config, trust_remote_code=remote, **options)
        else:
            model, report = auto.from_pretrained(
                config.model,
                config=model_config,
                output_loading_info=True,
                **options,
                **_source(config),
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return model.to(device).eval().requires_grad_(False)


def load_tokenizer(config: EngineConfig) -> Any:
    name = config.tokenizer or config.model
    source = _source(config) | ({"revision": None} if config.tokenizer else {})
    with _reading(f"the tokenizer of {name!r} (skip_tokenizer_init=True does without one)"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **source)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it is not backed by the `tokenizers` library")
        # Given no files, transformers builds some tokenizers with special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    return tokenizer


def eos_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    tokens: set[int] = set()
    for source in (model.generation_config, tokenizer):
        value = getattr(source, "eos_token_id", None)
        tokens.update([value] if isinstance(value, int) else value or ())
    return frozenset(token for token in tokens if 0 <= token < model.config.vocab_size)
