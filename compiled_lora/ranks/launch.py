"""Finds the other ranks that torchrun has started, or starts them."""

import atexit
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

from ..config import EngineConfig
from .group import Group, Place, dist

_FOLLOWER = f"{__name__.partition('.')[0]}.follower"


def join_or_start(config: EngineConfig) -> Group:
    size, timeout = config.tensor_parallel_size, config.distributed_timeout_seconds
    if config.torchrun_rank is None:
        followers = _Processes(config)
        return Group(followers.store, Place(0, size, 0, size), timeout, followers)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    place = Place(*(int(os.environ[name]) for name in names))
    if place.size != size:
        raise ValueError(f"tensor_parallel_size is {size}, but torchrun started {place.size} ranks")
    store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    prefix = f"compiled_lora/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return Group(dist.PrefixStore(prefix, store), place, timeout)


def join_parent() -> tuple[EngineConfig, Group]:
    """In a process that `_Processes` has started. It ends when its parent does, however."""
    config, rank, folder = pickle.load(sys.stdin.buffer)

    def end_with_parent() -> None:
        os.read(0, 1)
        atexit._run_exitfuncs()
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    size = config.tensor_parallel_size
    place = Place(rank, size, rank, size)
    return config, Group(_store(folder), place, config.distributed_timeout_seconds)


def _store(folder: str) -> object:
    return dist.FileStore(str(Path(folder, "store")), -1)


class _Processes:
    """A `group.Followers`."""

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
                [sys.executable, "-P", "-m", _FOLLOWER],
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

    def stop(self, grace: float) -> None:
        deadline = time.monotonic() + grace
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
