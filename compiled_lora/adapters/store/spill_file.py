"""The disk tier: packed adapters in one nameless file, which goes with the process."""

import contextlib
import io
import logging
import tempfile
from collections import OrderedDict

from ...utils.first_fit import Region, first_fit
from ..adapter import Adapter

logger = logging.getLogger(__name__)


class SpillFile:
    """Holds adapters' bytes, and evicts the least recently used. For one thread at a time."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._file: io.BufferedRandom | None = None
        self._regions: OrderedDict[Adapter, Region] = OrderedDict()

    @property
    def used(self) -> int:
        return sum(region.size for region in self._regions.values())

    def __contains__(self, adapter: Adapter) -> bool:
        return adapter in self._regions

    def write(self, adapter: Adapter, data: memoryview) -> None:
        """Keep an adapter if it can be kept. If not, its source still has it."""
        if adapter in self._regions:
            self._regions.move_to_end(adapter)
            return
        if len(data) > self._capacity:
            return
        while (region := first_fit(self._regions.values(), len(data), self._capacity)) is None:
            self._regions.popitem(last=False)
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (open until `close`)
            self._file.seek(region.start)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            logger.warning("an adapter could not be spilled, and will be read again: %s", error)
            self.close()
        else:
            self._regions[adapter] = region

    def read_into(self, adapter: Adapter, data: memoryview) -> None:
        assert self._file is not None
        self._regions.move_to_end(adapter)
        self._file.seek(self._regions[adapter].start)
        self._file.readinto(data)

    def drop(self, adapter: Adapter) -> None:
        if self._regions.pop(adapter, None) and self._file:
            self._file.truncate(max((region.stop for region in self._regions.values()), default=0))

    def close(self) -> None:
        self._regions.clear()
        if self._file:
            with contextlib.suppress(OSError):  # what a full disk refused is still buffered
                self._file.close()
        self._file = None
