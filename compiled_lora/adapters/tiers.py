"""Where an adapter's weights wait for the device: host memory, then disk, then their own files."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ..step import Adapter
from . import host_memory
from .spill import SpillFile


class Budget(NamedTuple):
    host_bytes: int
    host_adapters: int | None
    disk_bytes: int


class Tiers:
    """Safe on any thread. Only `add` waits for the disk."""

    def __init__(
        self, budget: Budget, dtype: torch.dtype, device: torch.device, ranks: int
    ) -> None:
        self._ranks = ranks
        self._budget, self._dtype, self._device = budget, dtype, device
        self._lock, self._disk_lock = threading.Lock(), threading.Lock()
        self._host: OrderedDict[Adapter, Tensor] = OrderedDict()
        """Least recently used first."""
        self._sources: dict[Adapter, Callable[[], Tensor]] = {}
        self._pinned: frozenset[Adapter] = frozenset()
        self._readers = ThreadPoolExecutor(2, "compiled_lora-fetch")
        self.disk = SpillFile(budget.disk_bytes)

    @property
    def host_bytes(self) -> int:
        with self._lock:
            return sum(values.nbytes for values in self._host.values())

    def add(self, adapter: Adapter, values: Tensor, source: Callable[[], Tensor]) -> None:
        """`source` gives the same values again, or raises AdapterError."""
        with self._lock:
            self._sources[adapter] = source
        self._keep(adapter, values)

    def fetch(self, adapter: Adapter) -> "Future[Tensor]":
        """Already done if the weights are in host memory."""
        with self._lock:
            if adapter not in self._host:
                return self._readers.submit(self._read, adapter, self._sources[adapter])
            self._host.move_to_end(adapter)
            future: Future[Tensor] = Future()
            future.set_result(self._host[adapter])
            return future

    def pin(self, adapters: frozenset[Adapter]) -> None:
        self._pinned = adapters

    def drop(self, adapter: Adapter) -> None:
        with self._lock:
            self._sources.pop(adapter, None)
            self._host.pop(adapter, None)
        self._readers.submit(self._drop_from_disk, adapter)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._sources.clear()
        self._host.clear()
        self.disk.close()

    def _read(self, adapter: Adapter, source: Callable[[], Tensor]) -> Tensor:
        values = None
        with self._disk_lock:
            if adapter in self.disk:
                values = host_memory.zeros(adapter.size * self._ranks, self._dtype, self._device)
                self.disk.read_into(adapter, host_memory.as_bytes(values))
        values = source() if values is None else values
        self._keep(adapter, values)
        return values

    def _keep(self, adapter: Adapter, values: Tensor) -> None:
        with self._disk_lock:
            with self._lock:
                if adapter in self._sources:
                    self._host[adapter] = values
            # Written first and removed after, so that it is in one tier or the other throughout.
            while surplus := self._surplus():
                self.disk.write(surplus[0], host_memory.as_bytes(surplus[1]))
                with self._lock:
                    self._host.pop(surplus[0], None)

    def _surplus(self) -> tuple[Adapter, Tensor] | None:
        most, is_full = self._budget.host_adapters, self.host_bytes > self._budget.host_bytes
        with self._lock:
            if not is_full and (most is None or len(self._host) <= most):
                return None
            return next((item for item in self._host.items() if item[0] not in self._pinned), None)

    def _drop_from_disk(self, adapter: Adapter) -> None:
        with self._disk_lock:
            self.disk.drop(adapter)
