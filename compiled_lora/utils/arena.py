"""Keeps track of what lies where in a buffer, so that no question about it needs a scan."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

_Owner = TypeVar("_Owner", bound=Hashable)


class Region(NamedTuple):
    """Consecutive elements of a buffer."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size

    def overlaps(self, other: "Region") -> bool:
        return self.start < other.stop and other.start < self.stop


class Arena(Generic[_Owner]):
    """A buffer's regions, each with its owner, and the gaps between them. No region is empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.regions: dict[_Owner, Region] = {}
        self._owners: dict[Region, _Owner] = {}
        self._by_address = [Region(0, 0), Region(capacity, 0)]
        """With the buffer's two ends, so that each region has neighbours."""
        self._gaps = [(capacity, 0)]
        """The size and start of the gap between each two neighbours, smallest first."""

    def add(self, owner: _Owner, region: Region) -> None:
        """Give an owner a region that is free."""
        index = bisect_left(self._by_address, region)
        before, after = self._by_address[index - 1 : index + 1]
        del self._gaps[bisect_left(self._gaps, _gap(before, after))]
        insort(self._gaps, _gap(before, region))
        insort(self._gaps, _gap(region, after))
        self._by_address.insert(index, region)
        self.regions[owner] = region
        self._owners[region] = owner
        self.used += region.size

    def remove(self, owner: _Owner) -> None:
        region = self.regions.pop(owner)
        index = bisect_left(self._by_address, region)
        before, _, after = self._by_address[index - 1 : index + 2]
        del self._gaps[bisect_left(self._gaps, _gap(before, region))]
        del self._gaps[bisect_left(self._gaps, _gap(region, after))]
        insort(self._gaps, _gap(before, after))
        del self._by_address[index]
        del self._owners[region]
        self.used -= region.size

    def gap_starts(self, size: int) -> Iterator[int]:
        """Where each gap that could hold this size starts, the tightest first."""
        for index in range(bisect_left(self._gaps, (size, 0)), len(self._gaps)):
            _, start = self._gaps[index]
            yield start

    def start_of_gap_before(self, owner: _Owner) -> int:
        """Where the free space would start, were this owner removed."""
        return self._by_address[bisect_left(self._by_address, self.regions[owner]) - 1].stop

    def owners_in(self, region: Region) -> Iterator[_Owner]:
        """The owners whose regions overlap this one, which must lie within the buffer."""
        index = bisect_left(self._by_address, region) - 1
        while (other := self._by_address[index]).start < region.stop:
            if other.overlaps(region):
                yield self._owners[other]
            index += 1


def _gap(before: Region, after: Region) -> tuple[int, int]:
    return after.start - before.stop, before.stop
