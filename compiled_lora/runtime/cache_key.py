"""What shapes a model's compiled code. No path, weight, adapter or pool size is among it."""

import dataclasses
import hashlib
import importlib.metadata
import json
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..compiler.cache import Ingredients
from ..config import EngineConfig
from ..model import load
from ..model.lineup import load_lineup

_PACKAGE = Path(__file__).parents[1]
# Fine-tuning changes these, and a forward pass does not read them.
_INCIDENTAL = {
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "initializer_range",
    "use_cache",
}
_INCIDENTAL |= {"bos_token_id", "eos_token_id", "pad_token_id", "transformers.js_config"}
_INCIDENTAL_ENDINGS = ("_version", "_path", "_name")


def ingredients(
    config: EngineConfig, model: Any, device: torch.device, taps: Sequence[int]
) -> Ingredients:
    """`model` may be on the meta device."""
    shapes = [(name, tuple(p.shape), p.dtype) for name, p in model.named_parameters()]
    return {
        **_flatten("config", model.config.to_dict()),
        "model source": _digest(path.read_bytes() for path in _model_files(model)),
        "weight shapes": _digest([repr(shapes).encode()]),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": _describe(device),
        "enable_lora": str(config.enable_lora),
        "tensor_parallel_size": str(config.tensor_parallel_size if config.is_parallel else None),
        "tapped layers": str(list(taps)),
        "disabled_passes": str(sorted(set(config.disabled_passes))),
        "python": "{}.{}".format(*sys.version_info),
        "torch": f"{torch.__version__} {torch.version.git_version[:10]}",
        "transformers": importlib.metadata.version("transformers"),
        "triton": _triton_version() if device.type == "cuda" else "unused",
        "ops source": _source_digest("ops"),
        "passes source": _source_digest("passes"),
        "engine source": _source_digest("compiler", "model", "runtime"),
    }


def ingredients_without_weights(config: EngineConfig) -> list[Ingredients]:
    """The model's, and then its draft's if it has one."""
    device, model_config = load.choose_device(config.device), load.load_config(config)
    dtype = load.choose_dtype(config.dtype, model_config, device)
    hollow = dataclasses.replace(config, load_format="dummy")
    lineup = load_lineup(hollow, model_config, torch.device("meta"), dtype)
    return [ingredients(member.config, member.model, device, member.taps) for member in lineup]


def _flatten(prefix: str, fields: dict[Any, Any]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in fields.items():
        if name in _INCIDENTAL or str(name).endswith(_INCIDENTAL_ENDINGS):
            continue
        if isinstance(value, dict):
            flat |= _flatten(f"{prefix}.{name}", value)
        else:
            flat[f"{prefix}.{name}"] = json.dumps(value, default=str)
    return flat


def _model_files(model: Any) -> list[Path]:
    """The files that define the model's modules. Remote code counts with all that came with it."""
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    files: set[Path] = set()
    for name in names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not name.startswith("torch."):
            is_remote = name.startswith("transformers_modules.")
            files.update(Path(file).parent.glob("*.py") if is_remote else [Path(file)])
    return sorted(files, key=lambda path: (path.name, path.stat().st_size))


def _source_digest(*packages: str) -> str:
    files = (path for name in packages for path in sorted((_PACKAGE / name).rglob("*")))
    return _digest(path.read_bytes() for path in files if path.suffix in (".py", ".json"))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _triton_version() -> str:
    import triton

    return str(triton.__version__)


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        # Inductor writes the device's number into the code that it generates.
        return f"{device}, {card.name}, {card.multi_processor_count} processors"
    # Inductor builds for the instructions of this very processor, and this C library.
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.processor()]
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), lines[0])
    vectors, libc = torch.backends.cpu.get_cpu_capability(), " ".join(platform.libc_ver())
    return f"{platform.machine()} {vectors} CPU, features {_digest([flags.encode()])[:8]}, {libc}"
