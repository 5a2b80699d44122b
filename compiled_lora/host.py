"""How much of the host's memory this process may still take."""

import contextlib
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# The folder, limit, use and reclaimable part, for each version of control groups.
_ACCOUNTS = (
    (".", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> int:
    """In a container, psutil sees the whole machine's."""
    available: int = psutil.virtual_memory().available
    for name, *files, reclaimable in _ACCOUNTS:
        folder = _CGROUP / name
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such account, or no limit
            limit, used = (int((folder / file).read_text()) for file in files)
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            available = min(available, limit - used + int(counts[reclaimable]))
    return max(available, 0)


def gib(size: float) -> str:
    return f"{max(size, 0) / 2**30:.4g} GiB"
