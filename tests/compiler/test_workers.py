"""Compile workers, and what is sent to them. `test_warm_start.py` has a whole start with them."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys

import psutil
import pytest
import torch
from torch import fx

from compiled_lora.api.config import EngineConfig
from compiled_lora.compiler import internals, pieces, worker_server, workers
from compiled_lora.compiler.cache import Cache
from compiled_lora.compiler.split import infer_shapes
from compiled_lora.ops.lora import fused_linear
from compiled_lora.utils.fork_server import ForkServer
from tests.processes import run_python


def piece_of(function):
    """It takes a row of 4 for each token, and a weight."""
    symbols = internals.Symbols()
    num_tokens = symbols.size("tokens", 16)
    fakes = [symbols.like(torch.empty(1, 4), (num_tokens, 4)), symbols.like(torch.empty(3, 4))]
    graph = fx.Graph()
    graph.output((function(graph, graph.placeholder("x"), graph.placeholder("weight")),))
    return infer_shapes(graph, fakes, symbols), num_tokens


def linear(graph, x, weight):
    op = torch.ops.compiled_lora.fused_linear.default
    return fx.Proxy(graph.call_function(op, (x, [weight], [], [])))[0].node


def test_a_piece_that_was_pickled_compiles_for_any_number_of_tokens():
    job = pickle.loads(pickle.dumps(pieces.as_job(*piece_of(linear), disabled_passes=[])))
    compiled = job()
    assert not compiled.fixes_tokens
    for num_tokens in (1, 5):
        x, weight = torch.randn(num_tokens, 4), torch.randn(3, 4)
        (y,) = internals.load_piece(compiled.data)(x, weight)
        assert torch.equal(y, fused_linear(x, [weight], [], [])[0])


def test_a_job_takes_the_programs_settings_with_it(monkeypatch):
    with torch._inductor.config.patch(epilogue_fusion=False):  # noqa: SLF001
        job = pieces.as_job(*piece_of(linear), disabled_passes=[])
    monkeypatch.setattr(pieces, "compile_piece", lambda *_: internals.Settings.current())
    with torch._inductor.config.patch(epilogue_fusion=True):  # noqa: SLF001
        assert job().inductor["epilogue_fusion"] is False


def test_a_piece_that_calls_the_models_own_function_is_not_sent():
    def own(x):
        return x + 1

    piece = piece_of(lambda graph, x, _: graph.call_function(own, (x,)))
    assert pieces.as_job(*piece, disabled_passes=[]) is None


def test_a_worker_that_fails_says_why_and_leaves_the_work_to_its_caller(monkeypatch, caplog):
    monkeypatch.setattr(workers, "_room_on", lambda _: 0)
    preload = functools.partial(exec, f"import {workers.__name__}")
    with contextlib.closing(ForkServer(preload)) as forks:
        monkeypatch.setenv("TRITON_CACHE_DIR", "set after the server has started")
        pool = workers.CompileWorkers(worker_server.WorkerServer(forks, 2), torch.device("cpu"))

        def call(*function, **options):
            return pool.submit(functools.partial(*function), **options).result()

        assert call(os.getenv, "TRITON_CACHE_DIR") == "set after the server has started"
        assert call(subprocess.call, [sys.executable, "-Sc", "exit = 1 / 0"]) == 1  # as ptxas may
        assert call(os.getpid, uses_device=True) is None
        assert not caplog.text
        assert call(int, "x") is None
        assert "invalid literal" in caplog.text
        assert call(os.abort) is None
        assert "has died" in caplog.text
        worker = psutil.Process(call(os.getpid))
        pool.close()
        assert not worker.is_running()


@pytest.mark.parametrize(
    ("cores", "num_ranks", "is_empty", "max_workers"),
    [
        (2, 1, True, None),
        (64, 1, True, 16),
        (16, 2, True, 8),
        (16, 8, True, None),
        (16, 1, False, None),
    ],
)
def test_they_start_early_only_for_a_certain_compile_on_a_large_host(
    tmp_path, monkeypatch, cores, num_ranks, is_empty, max_workers
):
    started = []
    monkeypatch.setattr(ForkServer, "__init__", lambda self, *_, **__: started.append(self))
    monkeypatch.setattr(ForkServer, "close", lambda self: started.remove(self))
    monkeypatch.setattr(worker_server, "available_memory", lambda: 2**40)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", str(cores))
    if not is_empty:
        Cache(tmp_path).fetch({}, dict, dict)
    config = EngineConfig(model="model", cache_dir=str(tmp_path), tensor_parallel_size=num_ranks)
    with worker_server.starting_early(config) as early:
        assert (early and early.max_workers) == max_workers
        with worker_server.worker_server(num_ranks) as server:
            assert early is None or server is early
    assert not started


def test_a_kernel_that_was_built_elsewhere_is_not_built_again(tmp_path):
    pytest.importorskip("triton")
    output = run_python("-m", "tests.compiler.building_elsewhere", TRITON_CACHE_DIR=tmp_path)
    assert output.split() == ["norm_kernel", "was", "cached"]
