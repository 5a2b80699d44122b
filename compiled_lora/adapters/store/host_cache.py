"""Where packed adapters wait for the device: in host memory, then on disk, then at their source."""

import contextlib
import shutil
import tempfile
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from torch import Tensor

from ...api.config import EngineConfig
from ...errors import AdapterError
from ...model.targets import AdapterTargets
from ...utils.host_memory import available_memory
from ..adapter import Adapter
from . import pinned_memory
from .spill_file import SpillFile

_DEFAULT_FRACTION = 0.25
"""The share of the free memory, and of the free disk, that adapters may take."""
_MAX_FETCHES = 16
"""At once. A few that wait for an object store must leave threads for those on disk."""
_MAX_STAGED_BYTES = 2**29
"""Of the device's memory, besides the newest adapter and the one that it replaces."""


class HostBudget(NamedTuple):
    """How much the host may hold."""

    memory_bytes: int
    max_adapters: int | None
    disk_bytes: int

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        memory_bytes = config.lora_host_memory_bytes
        if memory_bytes is None:
            memory_bytes = int(available_memory() * _DEFAULT_FRACTION)
        disk_bytes = config.lora_disk_bytes
        if disk_bytes is None:
            disk_bytes = int(shutil.disk_usage(tempfile.gettempdir()).free * _DEFAULT_FRACTION)
        return cls(memory_bytes, config.max_cpu_loras, disk_bytes)


class HostCache:
    """Keeps adapters' weights in host memory, and spills the least recently used to disk.

    An adapter that was packed on the device is *staged*: it stays there, and only has its room
    here set aside, until newer ones push it out. A trainer has mostly replaced it by then.

    Safe on any thread. Only adding and `unstage` wait for the disk.
    """

    def __init__(
        self, budget: HostBudget, targets: AdapterTargets, pinned: Container[Adapter]
    ) -> None:
        self.memory_bytes = 0
        self.disk = SpillFile(budget.disk_bytes)
        self._budget = budget
        self._targets = targets
        self._pinned = pinned
        self._in_memory: OrderedDict[Adapter, Tensor] = OrderedDict()
        """Least recently used first."""
        self._reloaders: dict[Adapter, dict[str, Callable[[], Tensor]]] = {}
        """By the path that each reads, since equal adapters are one, and a copy may be deleted.

        An adapter that came from tensors has none, so it must never leave both tiers.
        """
        self._dropped: deque[Adapter] = deque()
        """Those whose room on disk has yet to be freed."""
        self._unfinished: dict[Future[Tensor], Adapter] = {}
        self._interrupted: list[Future[Tensor]] = []
        """The fetches that were unfinished when this process was forked."""
        self._make_threads_and_locks()

    def is_in_memory(self, adapter: Adapter) -> bool:
        return adapter in self._in_memory

    def add(
        self, adapter: Adapter, values: Tensor, path: str, reload: Callable[[], Tensor]
    ) -> None:
        """Take an adapter in. `reload` gives the same values again, or raises AdapterError."""
        with self._lock:
            self._reloaders.setdefault(adapter, {})[path] = reload
        self._keep(adapter, values)

    def add_only_copy(self, adapter: Adapter, values: Tensor, replaced: Adapter | None) -> bool:
        """Take in an adapter that cannot be read again. Returns False if there is no room for it.

        It may have the memory of `replaced`, which is about to be dropped.
        """
        with self._lock:
            self._reloaders[adapter] = {}
        self._free_disk()
        if not self._keep(adapter, values, replaced):
            self.drop(adapter)
            return False
        if self._targets.is_asleep:
            self.unstage()
        elif not values.is_cpu:
            self.unstage(_MAX_STAGED_BYTES, but_for=(adapter, replaced))
        return True

    def unstage(self, bytes_left: int = 0, but_for: Container[Adapter | None] = ()) -> None:
        """Move the least recently used of the staged adapters to the host."""
        with self._disk_lock:
            with self._lock:
                staged = [
                    (adapter, values)
                    for adapter, values in reversed(self._in_memory.items())
                    if not values.is_cpu and adapter not in but_for
                ]
            for adapter, values in staged:
                bytes_left -= values.nbytes
                if bytes_left < 0:
                    on_host = self._allocate(adapter).copy_(values)
                    with self._lock:
                        if adapter in self._in_memory:
                            self._in_memory[adapter] = on_host

    def peek(self, adapter: Adapter) -> Tensor | None:
        """An adapter's weights, if they are in memory."""
        return self._in_memory.get(adapter)

    def fetch(self, adapter: Adapter) -> "Future[Tensor]":
        """Start to get an adapter's weights. The future is done already if they are in memory."""
        future: Future[Tensor] = Future()
        with self._lock:
            if self.is_in_memory(adapter):
                self._in_memory.move_to_end(adapter)
                future.set_result(self._in_memory[adapter])
            else:
                self._unfinished[future] = adapter
                self._fetchers.submit(self._finish, future)
        return future

    def drop(self, adapter: Adapter) -> None:
        with self._lock:
            self._reloaders.pop(adapter, None)
            self._forget_values(adapter)
        self._dropped.append(adapter)
        self._fetchers.submit(self._free_disk)

    def after_fork(self) -> None:
        """In a forked child, leave the parent its file. What lay there is read from its source."""
        self.disk.close()
        self._interrupted = list(self._unfinished)
        self._make_threads_and_locks()

    def resume_fetches(self) -> None:
        """Start again those that a fork interrupted: only a child that steps has a use for them."""
        while self._interrupted:
            self._fetchers.submit(self._finish, self._interrupted.pop())

    def close(self) -> None:
        self._fetchers.shutdown(cancel_futures=True)
        self._reloaders.clear()
        self._in_memory.clear()
        self.memory_bytes = 0
        self.disk.close()

    def _make_threads_and_locks(self) -> None:
        self._lock = threading.Lock()
        self._disk_lock = threading.Lock()
        self._fetchers = ThreadPoolExecutor(_MAX_FETCHES, "compiled_lora-fetch")

    def _finish(self, future: "Future[Tensor]") -> None:
        """Give a fetch its weights, or an AdapterError, which ends only the adapter's requests."""
        try:
            if future.running() or future.set_running_or_notify_cancel():
                future.set_result(self._read(self._unfinished[future]))
        except AdapterError as error:
            future.set_exception(error)
        except Exception as error:
            reason = f"the adapter was evicted, and reading it back failed with {error!r:.300}"
            future.set_exception(AdapterError(reason))
        finally:
            del self._unfinished[future]

    def _read(self, adapter: Adapter) -> Tensor:
        values = self._read_from_disk(adapter)
        if values is None:
            values = self._read_from_a_source(adapter)
        self._keep(adapter, values)
        return values

    def _read_from_a_source(self, adapter: Adapter) -> Tensor:
        with self._lock:
            reloaders = list(self._reloaders[adapter].values())
        if not reloaders:
            raise AdapterError(
                "the adapter came from tensors, and its copy on disk has been lost, to a failed "
                "read or a fork: load it again with load_inplace"
            )
        *older, newest = reloaders
        try:
            return newest()
        except AdapterError:
            for reload in reversed(older):
                with contextlib.suppress(AdapterError):
                    return reload()
            raise

    def _read_from_disk(self, adapter: Adapter) -> Tensor | None:
        with self._disk_lock:
            if adapter not in self.disk:
                return None
            values = self._allocate(adapter)
            return values if self.disk.read_into(adapter, pinned_memory.as_bytes(values)) else None

    def _allocate(self, adapter: Adapter) -> Tensor:
        size = adapter.size * self._targets.num_ranks
        return pinned_memory.zeros(size, self._targets.dtype, self._targets.device)

    def _keep(self, adapter: Adapter, values: Tensor, replaced: Adapter | None = None) -> bool:
        """Put an adapter in memory, and spill what is then over the budget.

        Returns False if that leaves it in memory, and the budget exceeded.
        """
        with self._disk_lock:
            with self._lock:
                if adapter in self._reloaders:  # it may have been dropped while it was read
                    self._forget_values(adapter)
                    self._in_memory[adapter] = values
                    self.memory_bytes += values.nbytes
            staying = {replaced}
            while self._is_over_budget(replaced):
                victim = self._next_to_spill(staying)
                if victim is None:
                    return not self.is_in_memory(adapter)
                if not self._spill(*victim):
                    staying.add(victim[0])
        return True

    def _spill(self, adapter: Adapter, values: Tensor) -> bool:
        """Take an adapter out of memory, unless it would then be nowhere. The disk is locked."""
        is_only_copy = self._reloaders.get(adapter) == {}
        # Written first and removed after, so that it is in one tier or the other throughout.
        if adapter in self.disk or self.disk.has_room(values.nbytes):
            data = pinned_memory.as_bytes(values.cpu())
            self.disk.write(adapter, data, is_evictable=not is_only_copy)
        if is_only_copy and adapter not in self.disk:
            return False
        with self._lock:
            self._forget_values(adapter)
        return True

    def _is_over_budget(self, replaced: Adapter | None) -> bool:
        with self._lock:
            num_bytes = self.memory_bytes
            num_adapters = len(self._in_memory)
            if replaced and replaced in self._in_memory:
                num_bytes -= self._in_memory[replaced].nbytes
                num_adapters -= 1
        max_adapters = self._budget.max_adapters
        is_over_count = max_adapters is not None and num_adapters > max_adapters
        return num_bytes > self._budget.memory_bytes or is_over_count

    def _next_to_spill(self, staying: Container[Adapter | None]) -> tuple[Adapter, Tensor] | None:
        with self._lock:
            for _ in range(len(self._in_memory)):
                adapter, values = next(iter(self._in_memory.items()))
                if adapter not in self._pinned and adapter not in staying:
                    return adapter, values
                self._in_memory.move_to_end(adapter)  # out of the next search's way
            return None

    def _forget_values(self, adapter: Adapter) -> None:
        """Take an adapter out of memory. The lock is held."""
        if (values := self._in_memory.pop(adapter, None)) is not None:
            self.memory_bytes -= values.nbytes

    def _free_disk(self) -> None:
        with self._disk_lock:
            while self._dropped:
                self.disk.drop(self._dropped.popleft())
