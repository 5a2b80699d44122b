"""Reads the files of an adapter's folder, within limits that are checked first.

They are a user's, who may rewrite them at any moment. So none is mapped into memory, and what was
read counts only if none has changed meanwhile.
"""

import contextlib
import io
import json
import os
import pickle
import stat
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...errors import quote
from ...model.hf import tokenizer_files
from ...utils.host_memory import available_memory
from ..failures import UnreadableError
from . import safetensors_format

CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
"""A classifier's trainer may have saved its model's config too, which names the labels."""
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
OTHER_CONFIGS = (MODEL_CONFIG, PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG)
"""What transformers may have saved beside an adapter. None changes what it computes."""
WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.safetensors.index.json",
    "adapter_model.bin",
    "adapter_model.bin.index.json",
)
"""The weights, or the index of their shards. The first that a folder has is read."""
MAX_CONFIG_BYTES: Final = 2**24
MAX_INDEX_BYTES: Final = 2**27
MAX_TOKENIZER_BYTES: Final = 2**28
"""Of all its files together."""
MAX_SHARDS: Final = 10_000
MAX_TENSORS: Final = 500_000
_CLOCK_TICK_SECONDS = 0.02
"""Two writes that are closer than this may leave a file with the same times."""
_LFS_POINTER = b"version https://git-lfs."

AdapterConfigJson: TypeAlias = dict[str, Any]
"""The fields of CONFIG, not yet checked."""


class _Version(NamedTuple):
    """What writing or replacing a file changes."""

    inode: int
    size: int
    modified: float
    changed: float


@contextlib.contextmanager
def unchanged(paths: Sequence[Path]) -> Iterator[None]:
    """Refuse what the block reads if one of these files is written, replaced, made or removed."""
    before = [_version(path) for path in paths]
    if any(abs(time.time() - each.changed) < _CLOCK_TICK_SECONDS for each in before if each):
        time.sleep(_CLOCK_TICK_SECONDS)
    try:
        yield
    finally:  # a change also explains any damage that the block met
        for path, version in zip(paths, before, strict=True):
            if _version(path) != version:
                raise UnreadableError(f"{path} changed while it was being read: try again")


def check_size(file: Path | str, size: int, limit: int) -> None:
    if size > limit:
        raise UnreadableError(f"{file} has {size:,} bytes, and the limit is {limit:,}")


def check_room(weights: Path | str, sizes: Iterable[int]) -> None:
    if (size := sum(sizes)) > available_memory() // 2:
        raise UnreadableError(f"{weights} holds {size:,} bytes, over half of the free memory")


def read_limited(path: Path, limit: int) -> bytes:
    """A file's bytes, unless it has more than `limit`."""
    with _open(path) as file:
        check_size(path, size := _size(file), limit)
        return file.read(size)


def read_config(folder: Path) -> AdapterConfigJson:
    if not (folder / CONFIG).exists():
        nested = sorted(str(config.parent) for config in folder.glob(f"*/{CONFIG}"))
        hint = f"; choose one of {', '.join(nested)}" if nested else ""
        raise UnreadableError(f"{folder} has no {CONFIG}{hint}")
    return _read_object(folder / CONFIG, MAX_CONFIG_BYTES)


def read_other_config(folder: Path, name: str) -> dict[str, Any]:
    """The fields of one of OTHER_CONFIGS; none if the folder lacks it."""
    path = folder / name
    return _read_object(path, MAX_CONFIG_BYTES) if path.exists() else {}


def find_weights(folder: Path) -> Path | None:
    """The one of WEIGHTS that would be read."""
    return next((folder / name for name in WEIGHTS if (folder / name).exists()), None)


def read_index(path: Path) -> dict[str, str]:
    """For each tensor, the name of the shard beside `path` that holds it; none if not an index."""
    if path.suffix != ".json":
        return {}
    shard_of = _read_object(path, MAX_INDEX_BYTES).get("weight_map")
    if not shard_of or not isinstance(shard_of, dict):
        raise UnreadableError(f"{path} must have a weight_map, from tensors to their files")
    _check_count(path, len(shard_of))
    for name in shard_of.values():
        if not _is_file_name(name):
            raise UnreadableError(f"{path} names {quote(name)}, not a file in its folder")
    if (count := len(set(shard_of.values()))) > MAX_SHARDS:
        raise UnreadableError(f"{path} names {count:,} shards, and the limit is {MAX_SHARDS:,}")
    return shard_of


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = find_weights(folder)
    if path is None:
        raise UnreadableError(f"{folder} has neither {' nor '.join(WEIGHTS)}")
    shard_of = read_index(path)
    shards = [folder / name for name in dict.fromkeys(shard_of.values())] or [path]
    tensors: dict[str, Tensor] = {}
    with unchanged(shards):
        check_room(path, (version.size for version in map(_version, shards) if version))
        for shard in shards:
            own = _read_shard(shard)
            if twice := [key for key in own if key in tensors]:
                raise UnreadableError(f"{shard} repeats another shard's {quote(twice[0])}")
            tensors |= own
            _check_count(path, len(tensors))
    if missing := shard_of.keys() - tensors.keys():
        raise UnreadableError(f"{path} lists {quote(min(missing))}, which no shard holds")
    return tensors


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """By their paths within the folder."""
    contents = {}
    bytes_left = MAX_TOKENIZER_BYTES
    for path in sorted(path for pattern in tokenizer_files.ALL for path in folder.glob(pattern)):
        if path.is_file():
            data = contents[str(path.relative_to(folder))] = read_limited(path, bytes_left)
            bytes_left -= len(data)
    return contents


def _version(path: Path) -> _Version | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Version(status.st_ino, status.st_size, status.st_mtime, status.st_ctime)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    """A regular file. A pipe or a device may never end, and opening one may block."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableError(f"{path} is not a regular file")
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe may have just replaced it
        with os.fdopen(descriptor, "rb") as file:
            yield file
    except OSError as error:
        raise UnreadableError(f"{path} cannot be read: {error.strerror or error}") from error


def _size(file: io.BufferedReader) -> int:
    return os.fstat(file.fileno()).st_size


def _read_object(path: Path, limit: int) -> dict[str, Any]:
    try:
        fields = json.loads(read_limited(path, limit))
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(fields, dict):
        raise UnreadableError(f"{path} must hold a JSON object")
    return fields


def _is_file_name(name: object) -> bool:
    is_text = isinstance(name, str) and name.isprintable() and len(name) < 256
    return is_text and name not in ("", ".", "..") and "/" not in str(name)


def _read_shard(path: Path) -> dict[str, Tensor]:
    with _open(path) as file:
        if file.peek().startswith(_LFS_POINTER):
            raise UnreadableError(f"{path} is a Git LFS pointer: run `git lfs pull`")
        try:
            if path.suffix != ".safetensors":
                return _read_pickle(path, file)
            entries = safetensors_format.read_header(file, _size(file))
            _check_count(path, len(entries))
            return safetensors_format.read_tensors(file, entries)
        except pickle.UnpicklingError as error:
            raise UnreadableError(f"{path} is damaged, or holds more than tensors") from error
        except (UnreadableError, MemoryError):
            raise
        except Exception as error:  # a damaged pickle may raise anything
            raise UnreadableError(f"{path} is empty, truncated or damaged: {error}") from error


def _read_pickle(path: Path, file: io.BufferedReader) -> dict[str, Tensor]:
    """A file of torch's, which may be compressed, and whose tensors may repeat their bytes."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            _check_count(path, len(archive.infolist()))
            check_room(path, (member.file_size for member in archive.infolist()))
    file.seek(0)
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in tensors.items()
    ):
        raise UnreadableError(f"{path} must map names to tensors")
    check_room(path, (tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    return tensors


def _check_count(path: Path, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise UnreadableError(f"{path} has {tensors:,} tensors, and the limit is {MAX_TENSORS:,}")
