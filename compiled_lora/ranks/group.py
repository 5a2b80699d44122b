"""One rank's connections to the others. Rank 0 leads, and watches for one that dies or hangs."""

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed
from torch import Tensor

from ..errors import RankError

dist: Any = torch.distributed
_T = TypeVar("_T")
_POLL_SECONDS = 0.05
_FOREVER = timedelta(days=3650)
_MESSAGE_BYTES = 2**12
"""A longer message takes a second broadcast."""
_REFUSAL = "refusal"
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    """Ranks on this machine."""


class Followers(Protocol):
    """The processes that this one has started."""

    def deaths(self) -> list[str]: ...

    def stop(self, grace: float) -> None: ...

    def remove_store(self) -> None: ...


class Group:
    """An `ops.collectives.Communicator`. It leaves torch's default process group to the program."""

    def __init__(
        self, store: Any, place: Place, timeout: float, followers: Followers | None = None
    ) -> None:
        self.rank, self.size, self.place = place.rank, place.size, place
        self._store, self._timeout, self._followers = store, timeout, followers
        self._control: Any = None
        self._device: Any = None
        self._rounds = 0
        self._failure: str | None = None
        self._deadline: float | None = None
        self._closed = threading.Event()
        # Re-entrant, since a collection on the thread that holds it may close a dropped engine.
        self._stopping = threading.RLock()

    def exchange(self, value: _T) -> list[_T]:
        """Every rank's value. For start-up, in which any rank may `refuse` instead."""
        self._rounds += 1
        keys = [f"{self._rounds}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))
        deadline = time.monotonic() + self._timeout
        while late := [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]:
            deaths = self._deaths()
            if self._store.check([_REFUSAL]):
                raise ValueError(self._store.get(_REFUSAL).decode())
            self.check()
            if deaths:
                raise RankError(deaths)
            if time.monotonic() > deadline:
                raise RankError(self._too_late(f"rank {' and '.join(late)} did not start"))
            time.sleep(_POLL_SECONDS)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def refuse(self, reason: str) -> None:
        self._store.compare_set(_REFUSAL, "", f"rank {self.rank}: {reason}")

    def connect(self, device: torch.device) -> None:
        """Plans and adapters go by gloo, and activations by NCCL if they are on GPUs."""
        self.exchange(None)
        # Under the watchdog's own limit, a backend would give up first, and say less.
        limit = timedelta(seconds=self._timeout + 10)
        if self.rank == 0:
            threading.Thread(target=self._watch, name="compiled_lora-ranks", daemon=True).start()
        with self.waiting():
            self._device = self._control = self._gloo(limit)
            if device.type == "cuda":
                self._device = self._nccl(limit)
            # NCCL connects and allocates on first use, which must come before any capture.
            probe = torch.zeros(1, device=device)
            self.all_reduce(probe)
            self.all_gather(probe.new_empty(self.size, 1), probe)
            self.broadcast(probe)
            probe.item()

    def all_reduce(self, tensor: Tensor) -> None:
        _finish(self._device.allreduce([tensor], _in_stream(dist.AllreduceOptions)))

    def all_gather(self, shares: Tensor, own: Tensor) -> None:
        options = _in_stream(dist.distributed_c10d.AllgatherOptions)
        _finish(self._device.allgather([list(shares)], [own], options))

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the values of rank 0."""
        _finish(self._device.broadcast([tensor], _in_stream(dist.BroadcastOptions)))

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        framed = bytearray(len(data).to_bytes(8) + data).ljust(_MESSAGE_BYTES)
        whole = torch.frombuffer(framed, dtype=torch.uint8)
        for part in filter(len, whole.tensor_split([_MESSAGE_BYTES])):
            self._control.broadcast(part, 0).wait()

    def receive(self) -> Any:
        """Waits for as long as rank 0 lives."""
        first = torch.empty(_MESSAGE_BYTES, dtype=torch.uint8)
        self._control.broadcast(first, 0, _FOREVER).wait()
        data = first.numpy().tobytes()
        if (missing := 8 + int.from_bytes(data[:8]) - len(data)) > 0:
            self._control.broadcast(rest := first.new_empty(missing), 0).wait()
            data += rest.numpy().tobytes()
        return pickle.loads(data[8:])

    def scatter(self, own: Tensor, shares: Sequence[Tensor] = ()) -> None:
        """In host memory. Rank 0 gives the shares."""
        inputs = [[share.view(torch.uint8) for share in shares]] if shares else []
        self._control.scatter([own.view(torch.uint8)], inputs, dist.ScatterOptions()).wait()

    def check(self) -> None:
        if self._failure:
            with self._stopping:  # the error says that the ranks are gone
                raise RankError(self._failure)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around work that needs the other ranks. After a fault they are out of step for good."""
        self.check()
        self._deadline = time.monotonic() + self._timeout
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError) and not self._failure:
                time.sleep(10 * _POLL_SECONDS)  # a rank's sockets close just before it is gone
            self._fail(self._deaths() or f"a step ended with {error!r}")
            if isinstance(error, Exception):
                raise RankError(self._failure) from error
            raise
        finally:
            self._deadline = None
        self.check()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with self._stopping:
            if not self._failure:
                self._stop(grace=10 if self._control else 0)
            self._device = self._control = None
            # Last: NCCL polls the store until it is destroyed, and waits minutes for a lost file.
            if self._followers:
                self._followers.remove_store()

    def _address(self, name: str) -> tuple[Any, int, int]:
        return dist.PrefixStore(name, self._store), self.rank, self.size

    def _gloo(self, limit: timedelta) -> Any:
        if self.place.local_size < self.size:
            return dist.ProcessGroupGloo(*self._address("gloo"), limit)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = limit
        return dist.ProcessGroupGloo(*self._address("gloo"), options)

    def _nccl(self, limit: timedelta) -> Any:
        """By default its watchdog ends the whole process, which is the caller's."""
        # Only this variable may be touched, since the backend's new threads are reading others.
        is_ours = _ERROR_HANDLING not in os.environ
        os.environ.setdefault(_ERROR_HANDLING, "0")
        try:
            return dist.ProcessGroupNCCL(*self._address("nccl"), limit)
        finally:
            if is_ours:
                del os.environ[_ERROR_HANDLING]

    def _watch(self) -> None:
        while not (self._failure or self._closed.wait(_POLL_SECONDS)):
            if (deaths := self._deaths()) and not self._closed.is_set():
                self._fail(deaths)
            elif (deadline := self._deadline) and time.monotonic() > deadline:
                self._fail(self._too_late("the ranks did not finish a step"))

    def _fail(self, reason: str) -> None:
        with self._stopping:
            if not self._failure:
                self._failure = f"{reason}; all ranks have stopped, so start the engine again"
                self._stop(grace=0)

    def _stop(self, grace: float) -> None:
        """Free whoever waits: gloo returns once its peers are gone, and NCCL once it is aborted."""
        if self._followers:
            self._followers.stop(grace)
        if self._device is not self._control:
            # NCCL's kernels end at once, but the call lasts until no CUDA graph holds one.
            thread = threading.Thread(target=self._device.abort, daemon=True)
            thread.start()
            thread.join(grace)

    def _deaths(self) -> str:
        return " and ".join(self._followers.deaths()) if self._followers else ""

    def _too_late(self, what: str) -> str:
        return f"{what} within distributed_timeout_seconds ({self._timeout:g})"


def _in_stream(kind: Any) -> Any:
    options = kind()
    options.asyncOp = False
    return options


def _finish(work: Any) -> None:
    """NCCL, which has put the work in the current stream, has nothing to wait for."""
    if work is not None:
        work.wait()
