import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from compiled_lora.ranks.group import Group, Place
from compiled_lora.runtime import executor, startup
from tests.conftest import CPU

TWO = CPU | {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 2**24, "max_loras": 32}


def followers(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [c for c in children if is_running(c) and "compiled_lora.follower" in c.cmdline()]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def ranks_on_threads(monkeypatch):
    """Followers as threads, which spares each the imports. They still talk through gloo."""
    pool, results, lock = ThreadPoolExecutor(8), [], threading.Lock()

    def start(config):
        store, size = dist.HashStore(), config.tensor_parallel_size
        first, *others = (Group(store, Place(r, size, r, size), 60) for r in range(size))
        results.extend(pool.submit(executor.serve_as_follower, config, g) for g in others)
        return first

    def load_lineup(*arguments, load=startup.load_lineup):
        with lock:  # loading changes torch's default dtype and seed
            return load(*arguments)

    monkeypatch.setattr(executor, "join_or_start", start)
    monkeypatch.setattr(startup, "load_lineup", load_lineup)
    yield
    assert all(isinstance(r.exception(60), ValueError | None) for r in results)
