"""Lends an engine's memory on a GPU to a trainer, and takes it back.

CUDA graphs hold addresses. So those stay reserved, and only the memory behind them comes and goes:
nothing is captured again.
"""

import contextlib
from collections.abc import Collection, Iterable
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ..adapters.store import pinned_memory
from ..compiler import internals
from ..errors import ConfigError, RequestError
from ..utils.host_memory import available_memory, gib
from ..utils.virtual_memory import virtual_memory

WEIGHTS: Final = "weights"
KV_CACHE: Final = "kv_cache"
"""vLLM's tags. The second stands for all but the weights."""
_MOVED_AT_ONCE = 2**29
"""Bytes of weights that may lie in both their old and their new place."""


class _Segment(NamedTuple):
    """One allocation of a pool of torch's, which holds one tensor or several."""

    address: int
    size: int


class DeviceMemory:
    """Where an engine allocates. This plain kind is torch's own, and gives nothing back."""

    def graph_pool(self) -> tuple[int, int]:
        """The pool that CUDA graphs take their activations from."""
        return torch.cuda.graph_pool_handle()

    def disposable(self) -> contextlib.AbstractContextManager[object]:
        """What this thread allocates in the block holds zeros after a sleep."""
        return contextlib.nullcontext()

    def preserve(self, tensors: Iterable[Tensor]) -> None:
        """Have these tensors keep their values through a sleep. It may change their addresses."""

    def sleep(self) -> None:
        """Give the memory back. Until all of it is awake, no step may run."""

    def wake_up(self, tags: Collection[str]) -> None:
        """Take these parts again. If the device lacks room, raise, and take nothing."""


class ReleasableMemory(DeviceMemory):
    """For `enable_sleep_mode` on a GPU. Use it with its device as the current one."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise ConfigError("enable_sleep_mode needs an NVIDIA GPU", "enable_sleep_mode")
        self._device = device
        self._memory = virtual_memory()
        allocator = internals.cuda_allocator(*self._memory.allocator_functions)
        self._weights = torch.cuda.MemPool(allocator)
        self._caches = torch.cuda.MemPool(allocator)
        self._graphs = torch.cuda.MemPool(allocator)
        self._backups: dict[_Segment, Tensor] = {}
        """The weights on the host. They never change, so only the first sleep copies them."""

    def graph_pool(self) -> tuple[int, int]:
        return self._graphs.id

    def disposable(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.use_mem_pool(self._caches)

    def preserve(self, tensors: Iterable[Tensor]) -> None:
        # Moved, and not loaded here: a pool would keep the room of the loader's temporaries too.
        storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if t.is_cuda
        }
        own = _segments(self._weights)
        num_moved = 0
        for address, storage in storages.items():
            if any(0 <= address - each.address < each.size for each in own):
                continue
            values = storage.clone()
            storage.resize_(0)
            with torch.cuda.use_mem_pool(self._weights):
                storage.resize_(values.nbytes())
            storage.copy_(values)
            if (num_moved := num_moved + values.nbytes()) > _MOVED_AT_ONCE:
                torch.cuda.empty_cache()
                num_moved = 0
        if not all(self._memory.is_mapped(each.address) for each in _segments(self._weights)):
            message = "enable_sleep_mode needs torch's default allocator: unset PYTORCH_ALLOC_CONF"
            raise ConfigError(message, "enable_sleep_mode")

    def sleep(self) -> None:
        torch.cuda.synchronize()
        if not self._backups:
            self._backups = self._copy_to_host(_segments(self._weights))
        for segment in _segments(self._weights, self._caches, self._graphs):
            self._memory.unmap(*segment)
        torch.cuda.empty_cache()  # the activations of steps that have no graph

    def wake_up(self, tags: Collection[str]) -> None:
        pools = {WEIGHTS: [self._weights], KV_CACHE: [self._caches, self._graphs]}
        wanted = _segments(*(pool for tag, own in pools.items() if tag in tags for pool in own))
        asleep = [each for each in wanted if not self._memory.is_mapped(each.address)]
        size = sum(each.size for each in asleep)
        if size > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()  # what a trainer in this process has finished with
        try:
            for segment in asleep:
                self._restore(segment)
        except BaseException as error:
            torch.cuda.synchronize()
            for segment in asleep:
                self._memory.unmap(*segment)
            if not isinstance(error, MemoryError):
                raise
            free = gib(torch.cuda.mem_get_info()[0])
            message = f"waking takes {gib(size)} of the GPU's memory, and {free} is free"
            raise torch.OutOfMemoryError(message) from None
        torch.cuda.synchronize()

    def _copy_to_host(self, segments: Collection[_Segment]) -> dict[_Segment, Tensor]:
        size = sum(each.size for each in segments)
        if size > (room := available_memory()):
            raise RequestError(
                f"sleep keeps the weights in host memory: they take {gib(size)}, "
                f"and {gib(room)} is free"
            )
        whole = pinned_memory.zeros(size, torch.uint8, self._device)
        backups = dict(zip(segments, whole.split([each.size for each in segments]), strict=True))
        for segment, backup in backups.items():
            self._memory.copy(backup.data_ptr(), *segment)
        torch.cuda.synchronize()
        return backups

    def _restore(self, segment: _Segment) -> None:
        self._memory.map(*segment, self._device.index)
        if (backup := self._backups.get(segment)) is None:
            self._memory.zero(*segment)
        else:
            self._memory.copy(segment.address, backup.data_ptr(), segment.size)


def _segments(*pools: torch.cuda.MemPool) -> list[_Segment]:
    snapshots = (pool.snapshot(include_traces=False) for pool in pools)
    return [_Segment(each["address"], each["total_size"]) for own in snapshots for each in own]
