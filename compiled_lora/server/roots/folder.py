"""A --lora-root on this machine, whose links may lead anywhere."""

import contextlib
import glob
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePath
from typing import Final

from ...adapters.failures import UnreadableError
from ...api.adapter_url import is_remote, local_path
from ...errors import ConfigError
from ...model.hf import tokenizer_files
from .base import (
    CONFIG,
    MAX_LISTED,
    AdapterRoot,
    FolderSnapshot,
    Stamp,
    canonical_name,
    normal_form,
)

logger = logging.getLogger(__name__)

MAX_WALKED: Final = 200_000
"""Most files and folders that one listing looks at."""
_REUSE_FACTOR = 20
"""A listing is reused for so many times as long as it took, so polling cannot slow the steps."""


class FolderRoot(AdapterRoot):
    """Adapters in a folder. One that a link gives a file from outside does not exist."""

    def __init__(self, given: str) -> None:
        self._given = Path(given).expanduser().absolute()
        self._real = self._given.resolve()
        super().__init__(str(self._real))
        self._listing_lock = threading.Lock()
        self._names: list[str] = []
        self._names_expire_at = 0.0

    def check(self) -> None:
        if not self._real.is_dir():
            raise ConfigError(f"--lora-root {self._given} is not a folder")

    def relative(self, path: str) -> str | None:
        if is_remote(path):
            return None
        path = local_path(path)
        for root in (self._given, self._real):
            if PurePath(path).is_relative_to(root):
                return normal_form(str(PurePath(path).relative_to(root)))
        return normal_form(path)

    def snapshot(self, relative: str) -> FolderSnapshot | None:
        from ...adapters.peft import files  # which needs torch, and so the engine's process

        try:
            folder = self._resolve(self._real / relative)
            paths = {
                folder / name: self._resolve(folder / name)
                for pattern in (files.CONFIG, *files.WEIGHTS, *tokenizer_files.ALL)
                for name in glob.glob(pattern, root_dir=folder, include_hidden=True)  # noqa: PTH207
            }
            with contextlib.suppress(UnreadableError):  # which loading it will report
                if weights := files.find_weights(folder):
                    shards = {folder / name for name in files.read_index(weights).values()}
                    paths |= {shard: self._resolve(shard) for shard in shards}
            with contextlib.suppress(UnreadableError):
                # Only a classifier reads it. Others often have a link to their base model's.
                labels = folder / files.MODEL_CONFIG
                if (
                    labels.is_symlink()
                    and files.read_config(folder).get("task_type") != "CAUSAL_LM"
                ):
                    self._resolve(labels)
        except (OSError, ValueError):
            return None
        stamps = {str(path): stamp for path, real in paths.items() if (stamp := _stamp(real))}
        return (
            FolderSnapshot(str(folder), stamps) if stamps and self._has_config(relative) else None
        )

    def names(self) -> list[str]:
        with self._listing_lock:
            if (began := time.monotonic()) >= self._names_expire_at:
                self._names = self._find_names()
                self._names_expire_at = began + _REUSE_FACTOR * (time.monotonic() - began)
            return self._names

    def is_deleted(self, relative: str, seen_at: float) -> bool:
        return not self._has_config(relative)

    def _has_config(self, relative: str) -> bool:
        """A quick look, which does not follow the folder's links to see where they lead."""
        return os.path.isfile(self._real / relative / CONFIG)  # noqa: PTH113

    def _find_names(self) -> list[str]:
        walk = self._walk()
        found = (self._adapter_of(entry) for entry in islice(walk, MAX_WALKED))
        names = sorted(islice(filter(None, found), MAX_LISTED))
        if next(walk, None):
            logger.warning("--lora-root is too large to list whole: %d are listed", len(names))
        return names

    def _walk(self) -> Iterator[os.DirEntry[str]]:
        """Everything under the root, nearest first. Links are not followed."""
        folders = deque([self._location])
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry

    def _adapter_of(self, entry: os.DirEntry[str]) -> str | None:
        """The name of the adapter of which this is the config, or to which it is a link."""
        if entry.name != CONFIG and not entry.is_symlink():
            return None
        folder = Path(entry.path).parent if entry.name == CONFIG else Path(entry.path)
        name = canonical_name(str(folder.relative_to(self._real)))
        try:
            if entry.is_symlink():
                self._resolve(self._resolve(folder) / CONFIG)
        except ValueError:
            return None
        return name if name and self._has_config(name) else None

    def _resolve(self, path: Path) -> Path:
        # Not strict, so that a link is judged alike whether or not its target exists.
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._real):
            raise ValueError(f"{path} leads out of the root")
        return real


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:  # it has just been removed, or is a link to nothing
        return None
    return Stamp(status.st_ino, status.st_size, status.st_ctime)
