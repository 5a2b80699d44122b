"""The folder of --lora-root: what lies inside it, and whether that has changed."""

import os
import posixpath
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Final, NamedTuple

from ..errors import ConfigError

MAX_NAME: Final = 256
SETTLE_SECONDS: Final = 1
"""How long an adapter's files must have been left alone to be taken as completely written."""

_CONFIG = "adapter_config.json"
# Not every file, so that a trainer may go on writing its logs and checkpoints beside an adapter.
_WATCHED = ("adapter_*", "*.safetensors", "*.bin", "*.json", "*.model", "vocab.txt", "merges.txt")


def canonical_name(name: str) -> str | None:
    """The one spelling of a path under the root, or None if it leads out.

    It looks at no file, so that it tells nothing of what is outside.
    """
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        return None
    return _normal_form(name)


class _Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    inode: int
    size: int
    change_time: float
    """Unlike the time of modification, `cp -p` cannot set it back."""


class Snapshot(NamedTuple):
    """An adapter's folder at one moment. Two are equal only if it has not changed in between."""

    folder: Path
    stamps: Mapping[Path, _Stamp]

    def seconds_to_settle(self) -> float:
        age = time.time() - max(stamp.change_time for stamp in self.stamps.values())
        return min(max(SETTLE_SECONDS - age, 0), SETTLE_SECONDS)  # a file server's clock may differ


class AdapterRoot:
    """Finds adapters under one folder, and never reaches outside it."""

    def __init__(self, given: str) -> None:
        self._given = Path(given).expanduser().absolute()
        self._real = self._given.resolve()
        if not self._real.is_dir():
            raise ConfigError(f"--lora-root {given} is not a folder")

    def relative(self, path: str) -> str | None:
        """A path, which may be absolute, as it is spelt from the root. None if it leads out."""
        for root in (self._given, self._real):
            if PurePath(path).is_relative_to(root):
                return _normal_form(str(PurePath(path).relative_to(root)))
        return _normal_form(path)

    def has_adapter(self, relative: str) -> bool:
        """A quick look, which does not follow the folder's links to see where they lead."""
        return os.path.isfile(self._real / relative / _CONFIG)  # noqa: PTH113

    def snapshot(self, relative: str) -> Snapshot | None:
        """The adapter at this path. None if there is none, or a link anywhere in it leads out."""
        try:
            folder = self._resolve(self._real / relative)
            if not self.has_adapter(relative):
                return None
            watched = [path for path in self._walk(folder) if _is_watched(path.relative_to(folder))]
        except (OSError, ValueError):
            return None
        # The folders too, whose stamps change when a file is added or removed.
        paths = {*watched, *(path.parent for path in watched)}
        stamps = {path: stamp for path in paths if (stamp := _stamp(path))}
        return Snapshot(folder, stamps) if stamps else None

    def is_mentioned(self, text: str) -> bool:
        return str(self._real) in text

    def hide(self, text: str) -> str:
        """A message with its paths made relative to the root."""
        return text.replace(f"{self._real}/", "").replace(str(self._real), ".")

    def _walk(self, folder: Path) -> Iterator[Path]:
        """Every entry at any depth, through links. Raises ValueError at one that leads out."""
        seen = {folder}
        unread = [folder]
        while unread:
            for entry in _entries(unread.pop()):
                path = Path(entry.path)
                yield path
                if entry.is_symlink() or entry.is_dir():
                    real = self._resolve(path)
                    if real not in seen and real.is_dir():
                        seen.add(real)
                        unread.append(path)

    def _resolve(self, path: Path) -> Path:
        # Not strict, so that a link is judged alike whether or not its target exists.
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._real):
            raise ValueError(f"{path} leads out of the root")
        return real


def _normal_form(path: str) -> str | None:
    normal = posixpath.normpath(path)
    return None if normal.partition("/")[0] in ("", "..") else normal


def _is_watched(path: PurePath) -> bool:
    """Whether loading the adapter may read the entry at this path in its folder."""
    is_at_top = len(path.parts) == 1
    return path.suffix == ".jinja" or (is_at_top and any(map(path.match, _WATCHED)))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:  # such as a checkpoint that its trainer has just removed
        return []


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:  # it has just been removed, or is a link to nothing
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_ctime)
