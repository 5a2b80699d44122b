"""What shapes a model's compiled code. No path, weight's value or pool size is among it."""

import importlib.metadata
import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final

import torch
from torch import nn

from ..api.config import EngineConfig
from ..compiler.ingredients import Ingredients, digest
from ..compiler.internals import Settings
from ..model.binding import quantized_weight_of
from ..model.hf.causal_lm import PreTrainedModel
from ..model.hf.tower import Tower
from ..ops import dependent_launch
from ..version import __version__

_PACKAGE = Path(__file__).parents[1]

SOURCES: Final = {
    "ops source": ("ops",),
    "passes source": ("passes",),
    "engine source": (
        "compiler",
        "model",
        "kv_cache/layout.py",
        "images/processed.py",
        "kv_cache/spec.py",
        "kv_cache/storage.py",
        "adapters/store/device_pool.py",
        "adapters/store/packing.py",
        "distributed/inner_features.py",
        "distributed/tp_plan.py",
        "speculation/eagle3",
        "runner/cache_key.py",
        "runner/compilation.py",
        "runner/input_buffers.py",
        "runner/model_runner.py",
        "runner/warmup.py",
    ),
}
"""Our files that are traced, that shape a traced input, or that choose the kernels to build."""

SETTINGS_IN_KEY: Final = frozenset(
    {
        "enable_lora",
        "disabled_passes",
        "tensor_parallel_size",
        "batch_invariant",
        # These count by what they resolve to, and not as they are spelt.
        "model",
        "revision",
        "hf_overrides",
        "trust_remote_code",
        "device",
        "dtype",
        "quantization",
        "kv_cache_dtype",
        "speculative_config",
        "language_model_only",
        "limit_mm_per_prompt",
    }
)
SETTINGS_NOT_IN_KEY: Final = frozenset(
    {
        # Values and text, which compiled code takes as inputs or never sees.
        "tokenizer",
        "tokenizer_revision",
        "download_dir",
        "skip_tokenizer_init",
        "load_format",
        "seed",
        "generation_config",
        "override_generation_config",
        "logprobs_mode",
        "mm_processor_kwargs",
        "allowed_media_domains",
        # What is done with compiled code.
        "compile",
        "cuda_graphs",
        "cache_dir",
        "debug_dump_dir",
        "enable_prefix_caching",
        "enable_sleep_mode",
        "distributed_timeout_seconds",
        # Sizes, which are dynamic in it.
        "max_model_len",
        "max_num_seqs",
        "max_num_batched_tokens",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "max_loras",
        "max_lora_rank",
        "max_cpu_loras",
        "lora_host_memory_bytes",
        "lora_disk_bytes",
    }
)
"""A test checks that every setting is in one of the two sets, and that these change no key."""

# Fields of a model's config that fine-tuning changes, and that a forward pass does not read.
_INCIDENTAL_FIELD = re.compile(
    r"architectures|auto_map|(torch_)?dtype|initializer_range|use_cache|(bos|eos|pad)_token_id"
    r"|transformers\.js_config|(transformers|unsloth)_version|model_name|.*_path"
)
# Variables that steer torch's and Triton's compilers, less those about where and how fast.
_COMPILER_VARIABLE = re.compile(
    r"(TORCHINDUCTOR|TORCHDYNAMO|TRITON)_(?!.*(CACHE|DIR|HOME|PATH|THREADS|WORKER|STORE)).*"
)


def ingredients(
    config: EngineConfig,
    model: PreTrainedModel,
    device: torch.device,
    aux_layers: Sequence[int],
    *,
    is_draft: bool = False,
    tower: Tower | None = None,
) -> Ingredients:
    """All that names a model's entry in the compile cache. `model` may be on the meta device."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    shapes = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors]
    quantized = [(name, w.signature) for name, t in tensors if (w := quantized_weight_of(t))]
    on_gpu = device.type == "cuda"
    return {
        "compiled_lora": __version__,
        "config.model_type": json.dumps(model.config.model_type),  # so that a miss names it early
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantisation": f"on {digest([repr(quantized).encode()])}" if quantized else "off",
        "kv_cache_dtype": config.kv_cache_dtype,
        "vision tower": _describe_tower(tower) if tower else "none",
        "device": describe_device(device),
        "enable_lora": str(config.enable_lora),
        "batch_invariant": str(config.batch_invariant),
        "tensor_parallel_size": str(config.tensor_parallel_size if config.is_parallel else None),
        "aux hidden layers": str(list(aux_layers)),
        "is a draft": str(is_draft),
        "disabled_passes": str(sorted(set(config.disabled_passes))),
        "python": "{}.{}".format(*sys.version_info),
        "torch": f"{torch.__version__} {torch.version.git_version[:10]}",
        "transformers": importlib.metadata.version("transformers"),
        "triton": _triton_version() if on_gpu else "unused",
        "dependent launch": str(dependent_launch.is_allowed()) if on_gpu else "unused",
        **_compiler_settings(),
        **_flatten("config", model.config.to_dict()),
        "weight shapes": digest([repr(shapes).encode()]),
        "model source": digest(path.read_bytes() for path in _model_files(model)),
        **{name: _source_digest(paths) for name, paths in SOURCES.items()},
    }


def _describe_tower(tower: Tower) -> str:
    """What decides how the text model takes an image, which its spec says and its code obeys."""
    processor = tower.processor
    fields = sorted(_flatten("", tower.model.config.to_dict()).items())
    sources = (path.read_bytes() for path in _model_files(tower.model))
    facts = repr((fields, processor.placeholder_id)).encode()
    return f"{processor.name} {digest([facts, *sources])}"


def _flatten(prefix: str, fields: Mapping[str, object]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in fields.items():
        if _INCIDENTAL_FIELD.fullmatch(str(name)):
            continue
        if isinstance(value, dict):
            flat |= _flatten(f"{prefix}.{name}", value)
        else:
            flat[f"{prefix}.{name}"] = json.dumps(value, default=str)
    return flat


def _model_files(model: nn.Module) -> list[Path]:
    """The files that define the model's modules. Remote code counts with all that came with it."""
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    files: set[Path] = set()
    for name in names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not name.startswith("torch."):
            is_remote = name.startswith("transformers_modules.")
            files.update(Path(file).parent.glob("*.py") if is_remote else [Path(file)])
    return sorted(files, key=lambda path: (path.name, path.stat().st_size))


def _compiler_settings() -> dict[str, str]:
    """What the program around us has told torch and Triton, which their compilers obey."""
    settings = Settings.current()
    return {
        **{f"inductor.{name}": repr(value) for name, value in settings.inductor.items()},
        "float32 matmul precision": settings.matmul_precision,
        "deterministic algorithms": str(settings.is_deterministic),
        **{name: value for name, value in os.environ.items() if _COMPILER_VARIABLE.fullmatch(name)},
    }


def source_files(path: str) -> list[Path]:
    """The files that an entry of SOURCES stands for."""
    root = _PACKAGE / path
    found = (file for file in (root, *root.rglob("*")) if file.suffix in (".py", ".json"))
    if not (files := sorted(filter(Path.is_file, found))):
        raise FileNotFoundError(f"{root} is missing, and the compile cache's key needs its source")
    return files


def _source_digest(paths: Iterable[str]) -> str:
    files = (file for path in paths for file in source_files(path))
    return digest(bytes(file.relative_to(_PACKAGE)) + file.read_bytes() for file in files)


def _triton_version() -> str:
    import triton

    return str(triton.__version__)


def describe_device(device: torch.device) -> str:
    """All of a device that compiled code depends on."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        # Inductor writes the device's number into the code that it generates.
        return f"{device}, {card.name}, {card.multi_processor_count} processors"
    # Inductor builds for the instructions of this very processor, and this C library.
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.processor()]
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), lines[0])
    vectors = torch.backends.cpu.get_cpu_capability()
    libc = " ".join(platform.libc_ver())
    return f"{platform.machine()} {vectors} CPU, {libc} {digest([flags.encode()])}"
