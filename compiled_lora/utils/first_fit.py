"""Finds room in a buffer: the device pool, or the file that adapters spill to."""

from collections.abc import Iterable
from typing import NamedTuple


class Region(NamedTuple):
    """Consecutive elements of a buffer."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size

    def overlaps(self, other: "Region") -> bool:
        return self.start < other.stop and other.start < self.stop


def first_fit(taken: Iterable[Region], size: int, capacity: int) -> Region | None:
    """The first free region of this size, if there is one."""
    start = 0
    for taken_start, taken_size in sorted(taken):
        if taken_start - start >= size:
            break
        start = taken_start + taken_size
    return Region(start, size) if start + size <= capacity else None
