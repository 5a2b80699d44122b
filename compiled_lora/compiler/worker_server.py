"""The server from which compile workers are forked. It may start before torch is imported here."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ..api.config import EngineConfig
from ..utils.fork_server import ForkServer
from ..utils.host_memory import available_memory
from ..utils.process import count_cores
from .cache import Cache

WORKER_BYTES = 2**30
"""Allowed for each worker in the host's memory, and in a GPU's for one that opens it."""
_MIN_WORKERS = 4
"""With fewer cores, the server's imports would cost more than the workers save."""
_MAX_WORKERS = 16
_LIMIT_VARIABLE = "TORCHINDUCTOR_COMPILE_THREADS"
_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or an import starts CUDA, which no fork survives
    _LIMIT_VARIABLE: "1",
}


class WorkerServer(NamedTuple):
    """A running server, and how many of its workers this rank has room for."""

    forks: ForkServer
    max_workers: int


_running: ContextVar[WorkerServer | None] = ContextVar("worker_server", default=None)


@contextlib.contextmanager
def worker_server(num_ranks: int) -> Iterator[WorkerServer | None]:
    """That of an enclosing block, or a new one. None if the host is too small for workers."""
    cores = int(os.environ.get(_LIMIT_VARIABLE) or count_cores())
    count = min(min(cores, available_memory() // WORKER_BYTES) // num_ranks, _MAX_WORKERS)
    if _running.get() or count < _MIN_WORKERS:
        yield _running.get()
        return
    preload = functools.partial(importlib.import_module, f"{__package__}.worker_preload")
    with contextlib.closing(ForkServer(preload, environment=_ENVIRONMENT)) as forks:
        token = _running.set(WorkerServer(forks, count))
        try:
            yield _running.get()
        finally:
            _running.reset(token)


def starting_early(config: EngineConfig) -> contextlib.AbstractContextManager[object]:
    """Run the server in the block if a compile is certain, so that its imports run beside ours."""
    if config.compile and Cache(config.cache_dir).is_empty():
        return worker_server(config.tensor_parallel_size)
    return contextlib.nullcontext()
