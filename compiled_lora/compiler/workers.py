"""Processes that compile pieces and kernels side by side. Threads would take turns at the GIL."""

import contextlib
import functools
import logging
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import torch

from ..utils.fork_server import ForkServer
from ..utils.host_memory import available_memory
from . import internals

logger = logging.getLogger(__name__)

_MIN_WORKERS = 4
"""With fewer cores, their imports would cost more than they save."""
_MAX_WORKERS = 16
_MAX_PIECES_AT_ONCE = 4
_WORKER_BYTES = 2**30
"""Allowed for each in the host's memory, and in a GPU's for one that opens it."""
_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or an import starts CUDA, which no fork survives
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}

_Result = TypeVar("_Result")


class _Reply(NamedTuple, Generic[_Result]):
    """What a call has returned, or else its traceback."""

    value: _Result | None = None
    error: str | None = None


class CompileWorkers:
    """They only save time: what one fails at is left to the caller, who gets the real error."""

    def __init__(self, count: int, device: torch.device) -> None:
        """Start them, so that they do their imports while the caller traces."""
        self._server = ForkServer(functools.partial(_prepare, device), environment=_ENVIRONMENT)
        self._is_closed = False
        self._places = ThreadPoolExecutor(count)
        num_on_device = min(count, _MAX_PIECES_AT_ONCE, _room_on(device))
        self._places_on_device = ThreadPoolExecutor(num_on_device) if num_on_device else None
        for _ in range(num_on_device):
            self.submit(functools.partial(_open, device), uses_device=True)

    def submit(
        self, function: Callable[[], _Result], *, uses_device: bool = False
    ) -> Future[_Result | None]:
        """Run a function that pickles. The result is None if no worker could."""
        if places := self._places_on_device if uses_device else self._places:
            return places.submit(self._call, function)
        return self._places.submit(lambda: None)

    def close(self) -> None:
        self._is_closed = True
        for places in filter(None, (self._places, self._places_on_device)):
            places.shutdown(wait=False, cancel_futures=True)
        self._server.close()

    def _call(self, function: Callable[[], _Result]) -> _Result | None:
        try:
            with self._server.worker() as worker:
                reply = worker.call(functools.partial(_reply_of, function))
        except (EOFError, ChildProcessError):
            reply = _Reply(error="its process has died")
        if reply.error and not self._is_closed:
            logger.warning("a compile worker failed, so its work is done here: %s", reply.error)
        return reply.value


@contextlib.contextmanager
def compile_workers(device: torch.device, num_ranks: int) -> Iterator[CompileWorkers | None]:
    """This rank's workers, unless the host has too few cores or too little memory for them."""
    room = min(internals.compile_threads(), available_memory() // _WORKER_BYTES)
    count = min(room // num_ranks, _MAX_WORKERS)
    if count < _MIN_WORKERS:
        yield None
        return
    with contextlib.closing(CompileWorkers(count, device)) as workers:
        yield workers


def _room_on(device: torch.device) -> int:
    """How many workers may open the device. They leave half of what is free."""
    if device.type != "cuda":
        return _MAX_WORKERS
    free, _ = torch.cuda.mem_get_info(device)
    return free // 2 // _WORKER_BYTES


def _prepare(device: torch.device) -> None:
    from . import build  # noqa: F401 (with the passes and the ops)

    internals.prepare_inductor(device)


def _open(device: torch.device) -> None:
    """Inductor asks the device about itself, and folds constants on it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros((), device=device)


def _reply_of(function: Callable[[], _Result]) -> _Reply[_Result]:
    try:
        return _Reply(function())
    except Exception:
        return _Reply(error=traceback.format_exc())
