"""Processes that compile pieces and kernels side by side. Threads would take turns at the GIL."""

import contextlib
import functools
import logging
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import torch

from .worker_server import WORKER_BYTES, WorkerServer, worker_server

logger = logging.getLogger(__name__)

_MAX_PIECES_AT_ONCE = 4

_Result = TypeVar("_Result")


class _Reply(NamedTuple, Generic[_Result]):
    """What a call has returned, or else its traceback."""

    value: _Result | None = None
    error: str | None = None


class CompileWorkers:
    """They only save time: what one fails at is left to the caller, who gets the real error."""

    def __init__(self, server: WorkerServer, device: torch.device) -> None:
        """Those that are to compile pieces get ready while the caller traces."""
        self._forks = server.forks
        self._triton_variables = {n: v for n, v in os.environ.items() if n.startswith("TRITON_")}
        self._is_closed = False
        self._places = ThreadPoolExecutor(server.max_workers)
        num_on_device = min(server.max_workers, _room_on(device))
        self._places_on_device = ThreadPoolExecutor(num_on_device) if num_on_device else None
        for _ in range(num_on_device):
            self.submit(functools.partial(_rehearse, device), uses_device=True)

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
        self._forks.kill_workers()

    def _call(self, function: Callable[[], _Result]) -> _Result | None:
        try:
            with self._forks.worker() as worker:
                if self._is_closed:  # it was forked too late to be killed
                    return None
                reply = worker.call(functools.partial(_reply_of, function, self._triton_variables))
        except (EOFError, ChildProcessError):
            reply = _Reply(error="its process has died")
        if reply.error and not self._is_closed:
            logger.warning("a compile worker failed, so its work is done here: %s", reply.error)
        return reply.value


@contextlib.contextmanager
def compile_workers(device: torch.device, num_ranks: int) -> Iterator[CompileWorkers | None]:
    """This rank's workers, unless the host has too few cores or too little memory for them."""
    with worker_server(num_ranks) as server:
        if server is None:
            yield None
            return
        with contextlib.closing(CompileWorkers(server, device)) as workers:
            yield workers


def _room_on(device: torch.device) -> int:
    """How many workers may open the device, as Inductor does. They leave half of what is free."""
    if device.type != "cuda":
        return _MAX_PIECES_AT_ONCE
    free, _ = torch.cuda.mem_get_info(device)
    return min(free // 2 // WORKER_BYTES, _MAX_PIECES_AT_ONCE)


def _rehearse(device: torch.device) -> None:
    from .pieces import compile_example

    if device.type == "cuda":
        torch.cuda.set_device(device)
    compile_example(device)


def _reply_of(function: Callable[[], _Result], variables: Mapping[str, str]) -> _Reply[_Result]:
    os.environ.update(variables)
    try:
        return _Reply(function())
    except Exception:
        return _Reply(error=traceback.format_exc())
