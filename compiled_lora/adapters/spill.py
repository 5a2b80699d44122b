"""The disk tier: packed adapters in one nameless file, which goes with the process."""

import contextlib
import logging
import tempfile
from collections import OrderedDict
from typing import IO

from ..extents import first_fit
from ..step import Adapter

logger = logging.getLogger(__name__)


class SpillFile:
    """Evicts the least recently used. For one thread at a time."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._file: IO[bytes] | None = None
        self._extents: OrderedDict[Adapter, tuple[int, int]] = OrderedDict()

    @property
    def used(self) -> int:
        return sum(size for _, size in self._extents.values())

    def write(self, adapter: Adapter, data: memoryview) -> None:
        if adapter in self._extents:
            self._extents.move_to_end(adapter)
        elif len(data) <= self._capacity:
            while (start := first_fit(self._extents.values(), len(data), self._capacity)) is None:
                self._extents.popitem(last=False)
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.seek(start)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                logger.warning("an adapter could not be spilled, and will be read again: %s", error)
                self.close()
            else:
                self._extents[adapter] = (start, len(data))

    def __contains__(self, adapter: Adapter) -> bool:
        return adapter in self._extents

    def read_into(self, adapter: Adapter, data: memoryview) -> None:
        assert self._file is not None
        self._extents.move_to_end(adapter)
        self._file.seek(self._extents[adapter][0])
        self._file.readinto(data)  # type: ignore[attr-defined]

    def drop(self, adapter: Adapter) -> None:
        if self._extents.pop(adapter, None) and self._file:
            self._file.truncate(max(map(sum, self._extents.values()), default=0))

    def close(self) -> None:
        file, self._file = self._file, None
        self._extents.clear()
        if file:
            with contextlib.suppress(OSError):  # what a full disk refused is still buffered
                file.close()
