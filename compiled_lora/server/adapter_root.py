"""The folder of --lora-root: what lies inside it, and whether that has changed."""

import contextlib
import glob
import os
import posixpath
import re
import time
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Final, NamedTuple

from ..errors import ConfigError
from ..model.hf import tokenizer_files

MAX_NAME: Final = 256
SETTLE_SECONDS: Final = 1
"""How long an adapter's files must have been left alone to be taken as completely written."""

_CONFIG = "adapter_config.json"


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
        """The adapter at this path. None if there is none, or a file that it needs lies outside.

        Other files do not count, so a trainer may keep its logs and checkpoints beside it.
        """
        from ..adapters.peft import files  # which needs torch, and so the engine's process

        try:
            folder = self._resolve(self._real / relative)
            paths = {
                folder / name: self._resolve(folder / name)
                for pattern in (files.CONFIG, *files.WEIGHTS, *tokenizer_files.ALL)
                for name in glob.glob(pattern, root_dir=folder, include_hidden=True)  # noqa: PTH207
            }
            with contextlib.suppress(files.UnreadableError):  # which loading it will report
                if weights := files.find_weights(folder):
                    shards = {folder / name for name in files.read_index(weights).values()}
                    paths |= {shard: self._resolve(shard) for shard in shards}
        except (OSError, ValueError):
            return None
        stamps = {path: stamp for path, real in paths.items() if (stamp := _stamp(real))}
        return Snapshot(folder, stamps) if stamps and self.has_adapter(relative) else None

    def is_mentioned(self, text: str) -> bool:
        return str(self._real) in text

    def hide(self, text: str) -> str:
        """A message with its paths made relative to the root."""
        root = rf"(?<![\w./-]){re.escape(str(self._real))}(/|(?![\w.-]))"
        return re.sub(root, lambda found: "" if found[1] else ".", text)

    def _resolve(self, path: Path) -> Path:
        # Not strict, so that a link is judged alike whether or not its target exists.
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._real):
            raise ValueError(f"{path} leads out of the root")
        return real


def _normal_form(path: str) -> str | None:
    normal = posixpath.normpath(path)
    return None if normal.partition("/")[0] in ("", "..") else normal


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:  # it has just been removed, or is a link to nothing
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_ctime)
