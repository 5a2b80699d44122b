"""Makes torch's process groups directly, which leaves its default group to the program.

This takes private names of torch: only they bind gloo to the loopback address.
"""

import contextlib
import os
import threading
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed
from torch import Tensor

dist: Any = torch.distributed  # its stubs lack most of what is used here
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Store(Protocol):
    """What we use of torch's key-value stores, through which ranks find each other."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def compare_set(self, key: str, expected: bytes, value: bytes, /) -> bytes: ...

    def get(self, key: str, /) -> bytes: ...

    def check(self, keys: list[str], /) -> bool: ...


class Work(Protocol):
    """A collective that may still be running."""

    def wait(self, timeout: timedelta = ..., /) -> object: ...

    def is_completed(self) -> bool: ...


class ProcessGroup(Protocol):
    """What we use of `ProcessGroupGloo` and `ProcessGroupNCCL`."""

    def allreduce(self, tensors: list[Tensor], options: object, /) -> Work | None: ...

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], options: object, /
    ) -> Work | None: ...

    def broadcast(self, tensors: list[Tensor], options: object, /) -> Work | None: ...

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], options: object, /
    ) -> Work | None: ...

    def abort(self) -> None: ...


def create_gloo(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    *,
    is_one_machine: bool,
) -> ProcessGroup:
    """A group for tensors in host memory. On one machine, it opens no port to the network."""
    options = timeout
    if is_one_machine:
        loopback = dist.ProcessGroupGloo._Options()
        loopback._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        loopback._timeout = timeout
        options = loopback
    backend: ProcessGroup = dist.ProcessGroupGloo(
        dist.PrefixStore("gloo", store), rank, size, options
    )
    return backend


def create_nccl(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """A group for tensors on GPUs, whose watchdog does not end the caller's whole process."""
    # Only this variable may be touched, since the backend's new threads are reading others.
    is_ours = _ERROR_HANDLING not in os.environ
    os.environ.setdefault(_ERROR_HANDLING, "0")
    try:
        backend: ProcessGroup = dist.ProcessGroupNCCL(
            dist.PrefixStore("nccl", store), rank, size, timeout
        )
    finally:
        if is_ours:
            del os.environ[_ERROR_HANDLING]
    return backend


def all_reduce(backend: ProcessGroup, tensor: Tensor) -> Work | None:
    return backend.allreduce([tensor], _in_stream(dist.AllreduceOptions()))


def all_gather(backend: ProcessGroup, shards: Tensor, own: Tensor) -> Work | None:
    options = _in_stream(dist.distributed_c10d.AllgatherOptions())
    return backend.allgather([list(shards)], [own], options)


def broadcast(
    backend: ProcessGroup, tensor: Tensor, timeout: timedelta | None = None
) -> Work | None:
    """Give every rank the values of rank 0, by default within the group's own timeout."""
    options = dist.BroadcastOptions()
    if timeout is not None:
        options.timeout = timeout
    return backend.broadcast([tensor], _in_stream(options))


def scatter(backend: ProcessGroup, own: Tensor, shards: list[Tensor]) -> Work | None:
    """Give each rank its one of rank 0's `shards`."""
    return backend.scatter([own], [shards] if shards else [], dist.ScatterOptions())


def ends_within(work: Work, seconds: float) -> bool:
    """Whether gloo's work ends in this time, well or not. It goes on if it does not."""
    with contextlib.suppress(RuntimeError):
        work.wait(timedelta(seconds=seconds))
    return work.is_completed()


def abandon(backend: ProcessGroup, work: Work) -> None:
    """Keep a backend until its work times out, since whoever dropped it would wait for that."""

    def hold(_: ProcessGroup) -> None:
        with contextlib.suppress(RuntimeError):
            work.wait()

    threading.Thread(target=hold, args=[backend], daemon=True).start()


def _in_stream(options: Any) -> object:
    """NCCL then puts the collective in the current stream, and returns no work to wait for."""
    options.asyncOp = False
    return options
