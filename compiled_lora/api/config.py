"""The engine's settings. The command line makes its flags from these fields."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Self, TypeVar

from ..errors import ConfigError, quote
from ..utils.checks import Checker
from .speculative_config import SpeculativeConfig
from .vllm_options.rule import Table, warn_once
from .vllm_options.settings import SETTINGS
from .vllm_options.translation import translate

_check = Checker(ConfigError)
_T = TypeVar("_T")

DTYPES: Final = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
"""From each accepted spelling to torch's."""

QUANTIZATIONS_AT_LOAD: Final = ("fp8", "bitsandbytes")
QUANTIZATIONS: Final = (
    *QUANTIZATIONS_AT_LOAD,
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "mxfp4", "gpt_oss_mxfp4"),
    *("compressed-tensors", "compressed_tensors"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
)
"""The others are vLLM's names for what a checkpoint has already, and only have to agree with it."""

KV_CACHE_DTYPES: Final = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}
"""From each accepted spelling to the one that the config then holds."""

LOGPROBS_MODES: Final = ("raw_logprobs", "processed_logprobs")

MAX_STEP_TOKENS: Final = 32_768
"""Compiled kernels index activations with 32 bits."""

DEFAULT_MAX_IMAGES: Final = 64

LORA_SIZES: Final = (
    "max_loras",
    "max_lora_rank",
    "max_cpu_loras",
    "lora_host_memory_bytes",
    "lora_disk_bytes",
)
"""The settings that size the adapters' memory tiers."""


def _setting(default: _T, help_text: str) -> _T:
    return dataclasses.field(default=default, metadata={"help": help_text})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Every setting of an engine, checked. Class a new one in `runner/cache_key.py` too."""

    model: str
    tokenizer: str | None = _setting(None, "Folder or Hub id of the tokenizer, if not the model's.")
    revision: str | None = _setting(None, "The model's branch, tag or commit on the Hub.")
    tokenizer_revision: str | None = _setting(None, "The tokenizer's, if not the model's.")
    download_dir: str | None = _setting(
        None, "Where models from the Hub are kept: by default Hugging Face's cache."
    )
    trust_remote_code: bool = _setting(False, "Run Python code that comes with the model.")
    hf_overrides: Mapping[str, Any] | None = _setting(
        None, "Fields to change in the model's config, such as rope_parameters."
    )
    load_format: str = _setting("auto", "'dummy' makes random weights from the config.")
    skip_tokenizer_init: bool = _setting(False, "Load no tokenizer: token ids in and out.")
    device: str = _setting("auto", "'cpu', 'cuda' or 'cuda:N'. 'auto' takes a GPU if there is one.")
    dtype: str = _setting("auto", "'auto' is the model's own on a GPU and float32 on the CPU.")
    quantization: str | None = _setting(
        None,
        "Quantise as it loads: 'fp8', or 'bitsandbytes' for NF4. A quantised model needs none.",
    )
    seed: int = _setting(0, "Seeds dummy weights and requests that have no seed.")
    generation_config: str = _setting(
        "vllm", "'auto' takes sampling defaults from the model's generation_config.json."
    )
    override_generation_config: Mapping[str, Any] | None = _setting(
        None, "Sampling defaults, such as temperature or max_new_tokens, over those."
    )
    logprobs_mode: str = _setting(
        "raw_logprobs", "'processed_logprobs' gives those of the distribution that is drawn from."
    )
    batch_invariant: bool = _setting(
        False, "Give a request the same bits, whatever runs beside it. Needs a GPU."
    )
    enable_sleep_mode: bool = _setting(False, "Let `sleep` give the GPU's memory back.")

    language_model_only: bool = _setting(False, "Leave the vision tower out, and refuse images.")
    limit_mm_per_prompt: Mapping[str, Any] | None = _setting(
        None, f'Most images in a prompt: by default {{"image": {DEFAULT_MAX_IMAGES}}}.'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _setting(
        None, "Options for the model's image processor, such as its size."
    )
    allowed_media_domains: Sequence[str] = _setting(
        (), "Hosts from which an image's URL may be fetched: by default none."
    )

    compile: bool = _setting(True, "Compile the model and, on a GPU, capture CUDA graphs.")
    cuda_graphs: bool = _setting(True, "Capture CUDA graphs when compiling for a GPU.")
    disabled_passes: Sequence[str] = _setting((), "Fusion passes to leave out.")
    cache_dir: str | None = _setting(
        None, "The compile cache: by default COMPILED_LORA_CACHE_DIR, or ~/.cache/compiled_lora."
    )
    debug_dump_dir: str | None = _setting(None, "Compile afresh and write every stage here.")

    max_model_len: int | None = _setting(None, "Most tokens in a prompt and its answer together.")
    max_num_seqs: int = _setting(256, "Most sequences in a step: one for each answer.")
    max_num_batched_tokens: int | None = _setting(
        None, "Most tokens in a step: by default 8192 on a GPU and 2048 on the CPU."
    )
    gpu_memory_utilization: float | None = _setting(
        None, "Fraction of the GPU's memory to use (0.9), or of the free RAM on the CPU (0.25)."
    )
    kv_cache_memory_bytes: int | None = _setting(None, "Size of the KV cache.")
    kv_cache_dtype: str = _setting("auto", "'fp8' holds twice the tokens of a 16-bit cache.")
    enable_prefix_caching: bool = _setting(True, "Reuse the KV cache of prompts that start alike.")

    enable_lora: bool = _setting(True, "Accept adapters.")
    max_loras: int | None = _setting(None, "Most distinct adapters in a step.")
    max_lora_rank: int | None = _setting(
        None, "With max_loras, sizes the adapter pool. It is not a limit on rank."
    )
    max_cpu_loras: int | None = _setting(None, "Most adapters kept in host memory.")
    lora_host_memory_bytes: int | None = _setting(
        None, "Host memory for adapters: by default a quarter of what is free."
    )
    lora_disk_bytes: int | None = _setting(
        None, "Temporary disk space for adapters beyond that: by default a quarter of what is free."
    )

    tensor_parallel_size: int = _setting(1, "Ranks that divide the model, each with its own GPU.")
    distributed_timeout_seconds: int = _setting(
        600, "How long one of those ranks may keep the others waiting."
    )

    speculative_config: SpeculativeConfig | None = _setting(
        None, "Draft ahead: method, num_speculative_tokens, model, ..."
    )

    @classmethod
    def from_arguments(cls, model: str | os.PathLike[str], given: Mapping[str, object]) -> Self:
        """Build one from `LLM`'s arguments, which may be paths, torch objects, None or vLLM's."""
        known = {"enforce_eager", *(field.name for field in dataclasses.fields(cls))}
        own = own_settings(given)
        if unknown := own.keys() - known:
            listed = ", ".join(sorted(unknown))
            raise ConfigError(f"settings that are not supported: {listed}", min(unknown))
        settings: dict[str, Any] = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **own}.items()
            if value is not None or name == "model"
        }
        for name in ("device", "dtype"):
            if name in settings:
                settings[name] = str(settings[name]).removeprefix("torch.")
        if settings.pop("enforce_eager", False) and settings.setdefault("compile", False):
            raise ConfigError("enforce_eager=True contradicts compile=True", "enforce_eager")
        if os.environ.get("VLLM_BATCH_INVARIANT") == "1":
            settings.setdefault("batch_invariant", True)
        if (speculative := settings.get("speculative_config")) is not None:
            settings["speculative_config"] = SpeculativeConfig.from_mapping(speculative)
        return cls(**settings)

    @property
    def is_parallel(self) -> bool:
        return self.tensor_parallel_size > 1

    @property
    def max_images(self) -> int:
        """In one prompt. With 0, the tower is not loaded."""
        limit = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        return 0 if self.language_model_only else _count_of(limit)

    @property
    def torchrun_rank(self) -> int | None:
        """This process's rank, if torchrun has started it as one of the ranks."""
        is_started = self.is_parallel and "TORCHELASTIC_RUN_ID" in os.environ
        return int(os.environ["RANK"]) if is_started else None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                _check.flag(field.name, value)
            elif field.name == "seed" or (field.name == "lora_disk_bytes" and value is not None):
                _check.integer(field.name, value, 0, 2**63 - 1)
            elif field.type is int or (field.type == int | None and value is not None):
                _check.integer(field.name, value, 1)
            elif field.type is str or (field.type == str | None and value is not None):
                _check.text(field.name, value)
        for name, choices in (
            ("dtype", DTYPES),
            ("quantization", QUANTIZATIONS),
            ("kv_cache_dtype", KV_CACHE_DTYPES),
            ("logprobs_mode", LOGPROBS_MODES),
        ):
            if (value := getattr(self, name)) is not None and value not in choices:
                message = f"{name} must be one of {', '.join(choices)}, not {quote(value)}"
                raise ConfigError(message, name)
        object.__setattr__(self, "kv_cache_dtype", KV_CACHE_DTYPES[self.kv_cache_dtype])
        if self.load_format not in ("auto", "dummy"):
            message = f"load_format must be 'auto' or 'dummy', not {quote(self.load_format)}"
            message += ": a model is read from its files in transformers' format"
            raise ConfigError(message, "load_format")
        if self.gpu_memory_utilization is not None:
            _check.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1)
        if self.max_num_batched_tokens is not None:
            _check.integer(
                "max_num_batched_tokens", self.max_num_batched_tokens, 1, MAX_STEP_TOKENS
            )
        for name, contents in (
            ("hf_overrides", "the config's fields"),
            ("limit_mm_per_prompt", "counts, such as {'image': 4}"),
            ("mm_processor_kwargs", "the processor's options"),
        ):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ConfigError(f"{name} must be a dict of {contents}", name)
        if isinstance(self.disabled_passes, str):
            raise ConfigError("disabled_passes must be a list of names", "disabled_passes")
        self._check_media()
        self._check_combinations()

    def _check_media(self) -> None:
        for kind, limit in (self.limit_mm_per_prompt or {}).items():
            if kind not in ("image", "audio", "video"):
                message = f"limit_mm_per_prompt has {quote(kind)}, and not image, audio or video"
                raise ConfigError(message, "limit_mm_per_prompt")
            _check.integer(f"limit_mm_per_prompt[{kind!r}]", _count_of(limit), 0)
            if kind != "image" and _count_of(limit):
                warn_once(f"limit_mm_per_prompt allows {kind}, which is refused even so")
        name = "allowed_media_domains"
        for host in _check.items(name, self.allowed_media_domains, "a list of hosts"):
            if not (isinstance(host, str) and re.fullmatch(r"[\w.:\[\]-]+", host)):
                message = f"{name} takes hosts, such as 'example.com', and not {quote(host)}"
                raise ConfigError(message, name)

    def _check_combinations(self) -> None:
        for switch, is_on, dependents in (
            ("enable_lora=False", not self.enable_lora, LORA_SIZES),
            ("compile=False", not self.compile, ("disabled_passes", "debug_dump_dir")),
            (
                "skip_tokenizer_init=True",
                self.skip_tokenizer_init,
                ("tokenizer", "tokenizer_revision"),
            ),
        ):
            for name in dependents:
                if is_on and getattr(self, name):
                    raise ConfigError(f"{name} has no meaning with {switch}", name)
        if self.batch_invariant and self.is_parallel:
            raise not_batch_invariant("with tensor_parallel_size, NCCL orders a sum by its size")
        if self.batch_invariant and not self.compile:
            raise not_batch_invariant("without compile, torch picks kernels by the batch's size")


def _count_of(limit: int | Mapping[str, int]) -> int:
    """One of `limit_mm_per_prompt`'s values. In vLLM's longer form, the rest is for profiling."""
    return limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, Mapping) else limit


def not_batch_invariant(reason: str) -> ConfigError:
    """The refusal of that setting."""
    return ConfigError(f"batch_invariant cannot hold: {reason}", "batch_invariant")


def own_settings(
    given: Mapping[str, object], table: Table = SETTINGS, spell: Callable[[str], str] = str
) -> dict[str, object]:
    """Settings that may have been written for vLLM, as ours. `translate` explains the arguments."""
    settings = translate(given, table, spell)
    name = "max_num_batched_tokens"
    if isinstance(num_tokens := settings.get(name), int) and num_tokens > MAX_STEP_TOKENS:
        warn_once(f"{spell(name)} is lowered to {MAX_STEP_TOKENS}, the most that a step holds")
        settings[name] = MAX_STEP_TOKENS
    return settings
