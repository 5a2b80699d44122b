"""The disk tier: packed adapters in one nameless file, which goes with the process."""

import io
import logging
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from ...utils.arena import Region
from ..adapter import Adapter

logger = logging.getLogger(__name__)


class SpillFile:
    """Holds adapters' bytes, and evicts the least recently used. For one thread at a time.

    An adapter may lie in several regions, so any gap serves and none is searched for.
    """

    def __init__(self, capacity: int) -> None:
        self.used = 0
        self._capacity = capacity
        self._file: io.FileIO | None = None
        self._space = _Space()
        self._regions: dict[Adapter, list[Region]] = {}
        self._evictable: OrderedDict[Adapter, None] = OrderedDict()
        """Those that can be read from their sources again. Least recently used first."""
        self._evictable_bytes = 0

    def __contains__(self, adapter: Adapter) -> bool:
        return adapter in self._regions

    def has_room(self, num_bytes: int) -> bool:
        """Whether so much would fit, once all that may be evicted had been."""
        return self.used - self._evictable_bytes + num_bytes <= self._capacity

    def write(self, adapter: Adapter, data: memoryview, *, is_evictable: bool = True) -> None:
        """Keep an adapter if it can be kept."""
        if adapter in self._regions:
            self._touch(adapter)
            return
        if not self.has_room(len(data)):
            return
        while self.used + len(data) > self._capacity:
            self._free(next(iter(self._evictable)))
        self._regions[adapter] = self._space.take(len(data))
        self.used += len(data)
        if is_evictable:
            self._evictable[adapter] = None
            self._evictable_bytes += len(data)
        try:
            # Unbuffered, so that a forked child has nothing of ours to flush when it exits.
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            _transfer(os.pwritev, self._file, self._regions[adapter], data)
        except OSError as error:
            logger.warning("an adapter could not be spilled: %s", error)
            self.drop(adapter)

    def read_into(self, adapter: Adapter, data: memoryview) -> bool:
        """Fill `data` with an adapter. If that fails, the file is given up."""
        assert self._file is not None
        self._touch(adapter)
        try:
            _transfer(os.preadv, self._file, self._regions[adapter], data)
        except OSError as error:
            logger.warning("a spilled adapter is lost, and will be read again: %s", error)
            self.close()  # a later write could pad a file that was cut short with zeros
            return False
        return True

    def drop(self, adapter: Adapter) -> None:
        if adapter in self._regions:
            self._free(adapter)
            if self._file and os.fstat(self._file.fileno()).st_size > self._space.end:
                self._file.truncate(self._space.end)

    def close(self) -> None:
        """Forget every adapter. The file's contents are left alone, for any process sharing it."""
        if self._file:
            self._file.close()
        self.used = 0
        self._file = None
        self._space = _Space()
        self._regions.clear()
        self._evictable.clear()
        self._evictable_bytes = 0

    def _touch(self, adapter: Adapter) -> None:
        if adapter in self._evictable:
            self._evictable.move_to_end(adapter)

    def _free(self, adapter: Adapter) -> None:
        regions = self._regions.pop(adapter)
        for region in regions:
            self._space.free(region)
        size = sum(region.size for region in regions)
        self.used -= size
        if adapter in self._evictable:
            del self._evictable[adapter]
            self._evictable_bytes -= size


class _Space:
    """The gaps in a file, and its end. Gaps that touch are joined."""

    def __init__(self) -> None:
        self.end = 0
        self._by_start: dict[int, Region] = {}
        self._by_stop: dict[int, Region] = {}

    def take(self, size: int) -> list[Region]:
        """Regions of this size in all: gaps first, and then more of the file."""
        taken = []
        while size and self._by_start:
            _, gap = self._by_start.popitem()
            del self._by_stop[gap.stop]
            part = Region(gap.start, min(size, gap.size))
            taken.append(part)
            size -= part.size
            if part != gap:
                self.free(Region(part.stop, gap.size - part.size))
        if size:
            taken.append(Region(self.end, size))
            self.end += size
        return taken

    def free(self, region: Region) -> None:
        for gap in (self._by_stop.get(region.start), self._by_start.get(region.stop)):
            if gap:
                del self._by_start[gap.start], self._by_stop[gap.stop]
                region = Region(min(gap.start, region.start), gap.size + region.size)
        if region.stop == self.end:
            self.end = region.start
        else:
            self._by_start[region.start] = self._by_stop[region.stop] = region


def _transfer(
    call: Callable[[int, Sequence[memoryview], int], int],
    file: io.FileIO,
    regions: Iterable[Region],
    data: memoryview,
) -> None:
    """Read or write all of `data`, which one system call need not do."""
    for region in regions:
        offset = region.start
        while offset < region.stop:
            count = call(file.fileno(), [data[: region.stop - offset]], offset)
            if not count:
                raise OSError("the file ends too soon")
            offset += count
            data = data[count:]
