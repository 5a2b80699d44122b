"""Finds an adapter's files and reads them."""

import json
import os
import pickle
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub.errors import HFValidationError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class UnreadableError(Exception):
    """The reason why an adapter's files cannot be read."""


def locate(location: str | os.PathLike[str]) -> Path:
    """The adapter's folder, given the folder, a file in it or a Hub id."""
    path = Path(location).expanduser()
    if path.is_file():
        if path.name not in (CONFIG, *WEIGHTS):
            raise UnreadableError(f"{path} is not an adapter's folder, {CONFIG} or {WEIGHTS[0]}")
        return path.parent
    if path.is_dir():
        return path
    try:
        patterns = [CONFIG, *WEIGHTS]
        return Path(huggingface_hub.snapshot_download(str(location), allow_patterns=patterns))
    except HFValidationError:
        raise UnreadableError(f"there is no folder {path}") from None
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        raise UnreadableError(
            f"there is no folder {path}, and the Hub gave no adapter of that name: {cause}"
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        nested = sorted(str(config.parent) for config in folder.glob(f"*/{CONFIG}"))
        hint = f"; choose one of {', '.join(nested)}" if nested else ""
        raise UnreadableError(f"{folder} has no {CONFIG}{hint}")
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(config, dict):
        raise UnreadableError(f"{path} must hold a JSON object")
    return config


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    path = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
    if path is None:
        raise UnreadableError(f"{folder} has neither {' nor '.join(WEIGHTS)}")
    try:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise UnreadableError(f"{path} is a Git LFS pointer: run `git lfs pull`")
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnreadableError(f"{path} is damaged, or holds more than tensors") from error
    except (OSError, EOFError, RuntimeError, safetensors.SafetensorError) as error:
        raise UnreadableError(f"{path} is empty, truncated or damaged: {error}") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in tensors.items()
    ):
        raise UnreadableError(f"{path} must map names to tensors")
    return tensors
