"""How much of the host's memory this process may still take."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP = Path("/sys/fs/cgroup")


class _CgroupFiles(NamedTuple):
    """Where one version of control groups keeps its account of memory."""

    folder: str
    limit: str
    usage: str
    reclaimable: str
    """A line of memory.stat."""


_CGROUP_VERSIONS = (
    _CgroupFiles(".", "memory.max", "memory.current", "inactive_file"),
    _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> int:
    """Free bytes, within a container's limit, which psutil does not see."""
    available: int = psutil.virtual_memory().available
    for files in _CGROUP_VERSIONS:
        folder = _CGROUP / files.folder
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such account, or no limit
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            available = min(available, limit - usage + int(counts[files.reclaimable]))
    return max(available, 0)


def gib(num_bytes: float) -> str:
    """A size as messages give it."""
    return f"{max(num_bytes, 0) / 2**30:.4g} GiB"
