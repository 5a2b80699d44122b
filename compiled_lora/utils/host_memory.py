"""How much of the host's memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")


class _CgroupVersion(NamedTuple):
    """Where one version of control groups keeps its account of memory."""

    file_system: str
    controller: str
    """Its name in /proc/self/cgroup. Version 2 has one hierarchy for all, which has none."""
    limit: str
    usage: str
    page_cache: tuple[str, ...]
    """Lines of memory.stat. What they count is given up on demand."""


_CGROUP_VERSIONS = (
    _CgroupVersion("cgroup2", "", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _CgroupVersion(
        "cgroup",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def available_memory() -> int:
    """Free bytes, within the limit of each cgroup that we are in, which psutil does not see."""
    available: int = psutil.virtual_memory().available
    for version in _CGROUP_VERSIONS:
        for folder in _cgroup_folders(version):
            with contextlib.suppress(OSError, ValueError):  # no such account, or no limit
                limit = int((folder / version.limit).read_text())
                usage = int((folder / version.usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(counts.get(name, 0)) for name in version.page_cache)
                available = min(available, limit - usage + page_cache)
    return max(available, 0)


def _cgroup_folders(version: _CgroupVersion) -> Iterator[Path]:
    """This process's cgroup, and each one above it that is mounted."""
    memberships = (line.split(":", 2) for line in _lines("cgroup"))
    own = next((p for _, names, p in memberships if version.controller in names.split(",")), "/")
    for line in _lines("mountinfo"):
        mount, _, source = line.partition(" - ")
        file_system, *_, options = source.split(" ")
        if file_system == version.file_system and version.controller in ("", *options.split(",")):
            # A container may mount only its own part of the hierarchy.
            root, mount_point = mount.split(" ")[3:5]
            path = PurePath(own)
            below = path.relative_to(root) if path.is_relative_to(root) else PurePath()
            yield from (Path(mount_point, each) for each in (below, *below.parents))


def _lines(name: str) -> list[str]:
    try:
        return (_PROCESS / name).read_text(errors="surrogateescape").split("\n")[:-1]
    except OSError:  # not Linux
        return []


def gib(num_bytes: float) -> str:
    """A size as messages give it."""
    return f"{max(num_bytes, 0) / 2**30:.4g} GiB"
