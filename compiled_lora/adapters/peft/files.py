"""Reads the files of an adapter's folder, within limits that are checked first."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any, Final, TypeAlias

import safetensors.torch
import torch

from ...utils.host_memory import available_memory

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MAX_CONFIG_BYTES: Final = 2**24
MAX_TENSORS: Final = 500_000

AdapterConfigJson: TypeAlias = dict[str, Any]
"""The fields of CONFIG, not yet checked."""


class UnreadableError(Exception):
    """The reason why an adapter's files cannot be read."""


def read_limited(path: Path, limit: int) -> bytes:
    """A file's bytes, unless it has more than `limit`."""
    if (size := path.stat().st_size) > limit:
        raise UnreadableError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
    return path.read_bytes()


def read_config(folder: Path) -> AdapterConfigJson:
    path = folder / CONFIG
    if not path.is_file():
        nested = sorted(str(config.parent) for config in folder.glob(f"*/{CONFIG}"))
        hint = f"; choose one of {', '.join(nested)}" if nested else ""
        raise UnreadableError(f"{folder} has no {CONFIG}{hint}")
    try:
        config = json.loads(read_limited(path, MAX_CONFIG_BYTES))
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
            with safetensors.safe_open(path, "pt") as archive:
                _check_count(path, len(archive.keys()))
            return safetensors.torch.load_file(path)
        _check_archive(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnreadableError(f"{path} is damaged, or holds more than tensors") from error
    except UnreadableError:
        raise
    except Exception as error:  # a damaged pickle may raise anything
        raise UnreadableError(f"{path} is empty, truncated or damaged: {error}") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in tensors.items()
    ):
        raise UnreadableError(f"{path} must map names to tensors")
    _check_count(path, len(tensors))
    return tensors


def _check_count(path: Path, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise UnreadableError(f"{path} has {tensors:,} tensors, and the limit is {MAX_TENSORS:,}")


def _check_archive(path: Path) -> None:
    """Refuse a file of torch's that is too large: it is read whole, and may be compressed."""
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_count(path, len(archive.infolist()))
            size = sum(member.file_size for member in archive.infolist())
    if size > available_memory() // 2:
        raise UnreadableError(f"{path} holds {size:,} bytes, over half of the free memory")
