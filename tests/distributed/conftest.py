import re
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from compiled_lora.distributed import executor
from compiled_lora.distributed.group import Group, Place
from compiled_lora.runner import startup
from tests.conftest import CPU

TWO = CPU | {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 2**24, "max_loras": 32}


def workers(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [
        c for c in children if is_running(c) and "compiled_lora.distributed.worker" in c.cmdline()
    ]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cause_of(error):
    """An error, whichever rank had it first."""
    return type(error), re.sub(r"^rank \d+: ", "", str(error))


@pytest.fixture
def ranks_on_threads(monkeypatch):
    """Workers as threads, which spares each the imports. They still talk through gloo.

    A worker may fail only if rank 0 has refused to start, and only for the same cause.
    """
    refusals = []
    pool, results, lock = ThreadPoolExecutor(8), [], threading.Lock()

    def start(config):
        store, size = dist.HashStore(), config.tensor_parallel_size
        first, *others = (Group(store, Place(r, size, r, size), 60) for r in range(size))
        results.extend(pool.submit(executor.run_worker, config, g) for g in others)
        return first

    def load_models(*arguments, load=startup.load_models):
        with lock:  # loading changes torch's default dtype and seed
            return load(*arguments)

    def report_failed_start(group, error, report=Group.report_failed_start):
        if group.rank == 0:
            refusals.append(cause_of(error))
        report(group, error)

    monkeypatch.setattr(Group, "report_failed_start", report_failed_start)
    monkeypatch.setattr(executor, "join_or_start", start)
    monkeypatch.setattr(startup, "load_models", load_models)
    yield
    for result in results:
        if (error := result.exception(60)) and cause_of(error) not in refusals:
            raise error
