"""What the server needs of --lora-root: which adapters lie there, and whether one has changed."""

import posixpath
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Final, NamedTuple

MAX_NAME: Final = 256
MAX_LISTED: Final = 10_000
"""Most adapters that are listed without having been loaded."""
SETTLE_SECONDS: Final = 1
"""How long an adapter's files must have been left alone to be taken as completely written."""
CONFIG: Final = "adapter_config.json"


def canonical_name(name: str) -> str | None:
    """The one spelling of a path under the root, or None if it leads out.

    It looks at no file, so that it tells nothing of what is outside.
    """
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        return None
    return normal_form(name)


def normal_form(path: str) -> str | None:
    """A relative path without its dots and extra slashes, or None if it leads out."""
    normal = posixpath.normpath(path)
    return None if normal.partition("/")[0] in ("", "..") else normal


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    identity: int | str
    """Its inode, or its version in an object store."""
    size: int
    change_time: float
    """Unlike the time of modification, `cp -p` cannot set it back."""


class FolderSnapshot(NamedTuple):
    """An adapter's folder at one moment. Two are equal only if it has not changed in between."""

    location: str
    """As a `lora_path`."""
    stamps: Mapping[str, Stamp]

    def seconds_to_settle(self) -> float:
        age = time.time() - max(stamp.change_time for stamp in self.stamps.values())
        return min(max(SETTLE_SECONDS - age, 0), SETTLE_SECONDS)  # a file server's clock may differ


class AdapterRoot(ABC):
    """Finds adapters under one folder or URL, and never reaches outside it. Safe on any thread."""

    def __init__(self, location: str) -> None:
        self._location = location

    @abstractmethod
    def check(self) -> None:
        """Raise ConfigError unless the root can be read now."""

    @abstractmethod
    def relative(self, path: str) -> str | None:
        """A path, which may be absolute, as it is spelt from the root. None if it leads out."""

    @abstractmethod
    def snapshot(self, relative: str) -> FolderSnapshot | None:
        """The adapter at this path, or None. Raises FetchError if the root cannot say.

        Only the files that are read count, so a trainer may keep its logs and checkpoints there.
        """

    def recheck(self, relative: str) -> FolderSnapshot | None:
        """`snapshot` for an adapter that serves, whose requests must not wait long for it."""
        return self.snapshot(relative)

    @abstractmethod
    def names(self) -> list[str]:
        """The paths of the folders that have a config, sorted: at most MAX_LISTED."""

    @abstractmethod
    def is_deleted(self, relative: str, seen_at: float) -> bool:
        """Whether an adapter is known to have gone since that `time.monotonic()`."""

    def is_mentioned(self, text: str) -> bool:
        return self._location in text

    def hide(self, text: str) -> str:
        """A message with its paths made relative to the root."""
        root = rf"(?<![\w./-]){re.escape(self._location)}(/|(?![\w.-]))"
        return re.sub(root, lambda found: "" if found[1] else ".", text)
