"""One rank's connections to the others. Rank 0 leads, and watches for one that dies or hangs."""

import contextlib
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..errors import RankError, UserError
from . import backends
from .backends import ProcessGroup, Store, Work

_T = TypeVar("_T")
_POLL_SECONDS = 0.05
_FOREVER = timedelta(days=3650)
_FIRST_BYTES = 2**12
"""The size of a message's first broadcast. A longer message takes a second."""
_LENGTH_BYTES = 8
_FAILED_START = "failed start"


class Place(NamedTuple):
    """Where a rank stands among all ranks, and among those on its machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int


class Workers(Protocol):
    """The processes of the other ranks, where this one has started them."""

    def deaths(self) -> list[str]: ...

    def stop(self, grace_seconds: float) -> None: ...

    def remove_store(self) -> None: ...


class Group:
    """The ranks of tensor parallelism, as one of them sees them.

    Start-up talks through the store. After `connect`, plans and adapters go by gloo, and
    activations by NCCL if they are on GPUs.
    """

    def __init__(
        self, store: Store, place: Place, timeout_seconds: float, workers: Workers | None = None
    ) -> None:
        self.place = place
        self.rank = place.rank
        self.size = place.size
        self.store = store
        self.timeout_seconds = timeout_seconds
        self.failure: str | None = None
        self.host_backend: ProcessGroup | None = None
        self.device_backend: ProcessGroup | None = None
        self._workers = workers
        self._num_exchanges = 0
        self._deadline: float | None = None
        self._closed = threading.Event()
        # Re-entrant, since a collection on the thread that holds it may close a dropped engine.
        self._stopping = threading.RLock()

    def exchange(self, value: _T) -> list[_T]:
        """Every rank's value, slowly. In start-up, any rank may `report_failed_start` instead."""
        self._num_exchanges += 1
        keys = [f"{self._num_exchanges}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(value))
        deadline = time.monotonic() + self.timeout_seconds
        while late := [str(rank) for rank, key in enumerate(keys) if not self.store.check([key])]:
            deaths = self._deaths()  # first, since a rank reports its failure and then dies
            if self.store.check([_FAILED_START]):
                raise pickle.loads(self.store.get(_FAILED_START))
            self.check()
            if deaths:
                raise RankError(deaths)
            if time.monotonic() > deadline:
                raise RankError(self._too_late(f"rank {' and '.join(late)} did not start"))
            time.sleep(_POLL_SECONDS)
        return [pickle.loads(self.store.get(key)) for key in keys]

    def report_failed_start(self, error: BaseException) -> None:
        """Have the other ranks raise this one's error, unless another has failed first."""
        kind = type(error) if isinstance(error, UserError) else RankError
        report = kind(f"rank {self.rank}: {str(error) or repr(error)}")
        self.store.compare_set(_FAILED_START, b"", pickle.dumps(report))

    def connect(self, device: torch.device) -> None:
        self.exchange(None)
        # Under the watchdog's own limit, a backend would give up first, and say less.
        address = (self.store, self.rank, self.size, timedelta(seconds=self.timeout_seconds + 10))
        if self.rank == 0:
            threading.Thread(target=self._watch, name="compiled_lora-ranks", daemon=True).start()
        with self.waiting():
            is_one_machine = self.place.local_size == self.size
            self.host_backend = backends.create_gloo(*address, is_one_machine=is_one_machine)
            self.device_backend = self.host_backend
            if device.type == "cuda":
                self.device_backend = backends.create_nccl(*address)
            # NCCL connects and allocates on first use, which must come before any capture.
            probe = torch.zeros(1, device=device)
            self.all_reduce(probe)
            self.all_gather(probe.new_empty(self.size, 1), probe)
            self.broadcast(probe)
            probe.item()

    def all_reduce(self, tensor: Tensor) -> None:
        self._finish(backends.all_reduce(_connected(self.device_backend), tensor))

    def all_gather(self, shards: Tensor, own: Tensor) -> None:
        self._finish(backends.all_gather(_connected(self.device_backend), shards, own))

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the values of rank 0."""
        self._finish(backends.broadcast(_connected(self.device_backend), tensor))

    def send(self, message: object) -> None:
        """From rank 0 to every worker's `receive`."""
        data = pickle.dumps(message)
        framed = bytearray(len(data).to_bytes(_LENGTH_BYTES) + data).ljust(_FIRST_BYTES)
        for part in torch.frombuffer(framed, dtype=torch.uint8).tensor_split([_FIRST_BYTES]):
            if len(part):
                self._finish(backends.broadcast(_connected(self.host_backend), part))

    def receive(self) -> object:
        """Rank 0's next message. Waits for as long as rank 0 lives."""
        data = self._receive_bytes(_FIRST_BYTES, _FOREVER)
        num_missing = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES]) - len(data)
        if num_missing > 0:
            data += self._receive_bytes(num_missing)
        return pickle.loads(data[_LENGTH_BYTES:])

    def scatter(self, own: Tensor, shards: Sequence[Tensor] = ()) -> None:
        """Fill `own` with this rank's one of the shards that rank 0 gives, in host memory."""
        as_bytes = [shard.view(torch.uint8) for shard in shards]
        self._finish(
            backends.scatter(_connected(self.host_backend), own.view(torch.uint8), as_bytes)
        )

    def check(self) -> None:
        """Raise RankError if a rank has been lost."""
        if self.failure:
            with self._stopping:  # the error says that the ranks are gone
                raise RankError(self.failure)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Guard work that needs the other ranks. After any fault they are out of step for good."""
        self.check()
        self._deadline = time.monotonic() + self.timeout_seconds
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError) and not self.failure:
                time.sleep(10 * _POLL_SECONDS)  # a rank's sockets close just before it is gone
            self._fail(self._deaths() or f"a step ended with {error!r}")
            if isinstance(error, Exception):
                raise RankError(self.failure) from error
            raise
        finally:
            self._deadline = None
        self.check()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with self._stopping:
            if not self.failure:
                self._stop(grace_seconds=10 if self.host_backend else 0)
            self.device_backend = None
            self.host_backend = None
            # Last: NCCL polls the store until it is destroyed, and waits minutes for a lost file.
            if self._workers:
                self._workers.remove_store()

    def _receive_bytes(self, size: int, timeout: timedelta | None = None) -> bytes:
        buffer = torch.empty(size, dtype=torch.uint8)
        self._finish(backends.broadcast(_connected(self.host_backend), buffer, timeout))
        return buffer.numpy().tobytes()

    def _finish(self, work: Work | None) -> None:
        """Wait for gloo's work. Rank 0 also heeds its watchdog: gloo can miss a peer's death."""
        if work is None:
            return
        while self.rank == 0 and not backends.ends_within(work, _POLL_SECONDS):
            if self.failure:
                backends.abandon(_connected(self.host_backend), work)
                self.check()
        work.wait()

    def _watch(self) -> None:
        while not (self.failure or self._closed.wait(_POLL_SECONDS)):
            if (deaths := self._deaths()) and not self._closed.is_set():
                self._fail(deaths)
            elif (deadline := self._deadline) and time.monotonic() > deadline:
                self._fail(self._too_late("the ranks did not finish a step"))

    def _fail(self, reason: str) -> None:
        with self._stopping:
            if not self.failure:
                self.failure = f"{reason}; all ranks have stopped, so start the engine again"
                self._stop(grace_seconds=0)

    def _stop(self, grace_seconds: float) -> None:
        """Free whoever waits: gloo returns once the others are gone, and NCCL once aborted."""
        if self._workers:
            self._workers.stop(grace_seconds)
        if self.device_backend is not self.host_backend:
            # NCCL's kernels end at once, but the call lasts until no CUDA graph holds one.
            thread = threading.Thread(target=_connected(self.device_backend).abort, daemon=True)
            thread.start()
            thread.join(grace_seconds)

    def _deaths(self) -> str:
        return " and ".join(self._workers.deaths()) if self._workers else ""

    def _too_late(self, what: str) -> str:
        return f"{what} within distributed_timeout_seconds ({self.timeout_seconds:g})"


def _connected(backend: ProcessGroup | None) -> ProcessGroup:
    assert backend is not None, "the group is not connected"
    return backend
