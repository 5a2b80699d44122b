"""Finds the other ranks that torchrun has started, or starts them."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch

from ..api.config import EngineConfig
from ..errors import ConfigError
from ..utils.process import exit_without_joining_threads
from .backends import Store, dist
from .group import Group, Place

WORKER_MODULE = f"{__package__}.worker"


def join_or_start(config: EngineConfig) -> Group:
    """This process's group. Unless torchrun has started the ranks, it starts them and is rank 0."""
    size = config.tensor_parallel_size
    timeout = config.distributed_timeout_seconds
    if config.torchrun_rank is None:
        workers = _WorkerProcesses(config)
        return Group(workers.store, Place(0, size, 0, size), timeout, workers)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    place = Place(*(int(os.environ[name]) for name in names))
    if place.size != size:
        message = f"tensor_parallel_size is {size}, but torchrun started {place.size} ranks"
        raise ConfigError(message, "tensor_parallel_size")
    store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    prefix = f"compiled_lora/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return Group(dist.PrefixStore(prefix, store), place, timeout)


def join_parent() -> tuple[EngineConfig, Group]:
    """A worker's settings and group, from the rank 0 that started it and that it will end with."""
    config, rank, folder = pickle.load(sys.stdin.buffer)

    def end_with_parent() -> None:
        os.read(0, 1)
        exit_without_joining_threads()

    threading.Thread(target=end_with_parent, daemon=True).start()
    size = config.tensor_parallel_size
    place = Place(rank, size, rank, size)
    return config, Group(_store(folder), place, config.distributed_timeout_seconds)


def _store(folder: str) -> Store:
    store: Store = dist.FileStore(str(Path(folder, "store")), -1)
    return store


class _WorkerProcesses:
    """Starts a process for each rank after the first, and stops them."""

    def __init__(self, config: EngineConfig) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="compiled_lora-ranks-")
        self.store = _store(self._folder.name)
        threads = max(torch.get_num_threads() // config.tensor_parallel_size, 1)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path),
            "OMP_NUM_THREADS": str(threads),
        }
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        for rank in range(1, config.tensor_parallel_size):
            # In a session of its own, where the terminal's Ctrl-C does not reach it.
            process = self._processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", WORKER_MODULE],
                bufsize=0,
                stdin=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
            assert process.stdin
            process.stdin.write(pickle.dumps((config, rank, self._folder.name)))

    def deaths(self) -> list[str]:
        return [
            f"rank {rank} was killed ({signal.strsignal(-code)})"
            if code < 0
            else f"rank {rank} ended with status {code}"
            for rank, process in self._processes.items()
            if (code := process.poll()) is not None
        ]

    def stop(self, grace_seconds: float) -> None:
        deadline = time.monotonic() + grace_seconds
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with Inductor's workers
            process.wait()
        self._processes = {}

    def remove_store(self) -> None:
        self._folder.cleanup()
