"""Moves built Triton kernels, and their launchers, in and out of the compile cache."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .cache import Files

_HERE = b"$TRITON_CACHE_DIR"


@functools.cache
def _folder() -> Path:
    """Our Triton cache, one for the process: Triton builds a kernel once, for all engines."""
    folder = tempfile.mkdtemp(prefix="compiled_lora-triton-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def private_cache() -> Iterator[None]:
    """Make Triton, and Inductor's workers, look in our folder and build into it."""
    changes = {"TRITON_CACHE_DIR": str(_folder()), "TRITON_STORE_BINARY_ONLY": "1"}
    before = {name: os.environ.pop(name) for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


def collect() -> Files:
    """All that Triton has built in our folder."""
    paths = (path for path in _folder().glob("*/*") if path.is_file())
    return {
        str(path.relative_to(_folder())): _relocate(
            path, path.read_bytes(), bytes(_folder()), _HERE
        )
        for path in paths
    }


def restore(files: Files) -> None:
    """Put what `collect` gave where Triton will find it."""
    for name, data in files.items():
        # Overwriting a library that is loaded would crash the process.
        if not (path := _folder() / name).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(_relocate(path, data, _HERE, bytes(_folder())))


def _relocate(path: Path, data: bytes, old: bytes, new: bytes) -> bytes:
    """Change the folder in a kernel's list of files, which Triton writes with absolute paths."""
    return data.replace(old, new) if path.name.startswith("__grp__") else data
