"""Ranks in processes of their own: compiled, under torchrun, and failing."""

import gc
import json
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from compiled_lora import LLM, RankError
from compiled_lora.api.config import EngineConfig
from compiled_lora.distributed.group import Group
from tests.distributed.conftest import TWO, is_running, workers
from tests.models import generate, ours, scored
from tests.processes import finish, run_python, spawn
from tests.speculation.conftest import greedy

LENGTHS = [5, 130, 1, 64, 33]


def drafting_with(model):
    return {"method": "draft_model", "model": model, "num_speculative_tokens": 3, "adaptive": False}


def assert_same_as_one_rank_and_peft(llm, setup):
    loras, params = [*setup.loras, None], greedy(12, logprobs=3)
    outputs, alone = (generate(each, loras, LENGTHS, params) for each in (llm, setup.engine()))
    for output, expected in zip(outputs, alone, strict=True):
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids
        torch.testing.assert_close(ours(output), ours(expected), atol=1e-3, rtol=0)
        setup.oracle.assert_matches(output)
    assert any(counts.num_drafts for counts in llm.speculation_stats.values())


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_two_compiled_ranks_with_adapters_and_drafts(tiny, family, tmp_path):
    setup = tiny(family)
    pieces = 4
    settings = TWO | {"max_num_seqs": 16, "speculative_config": drafting_with(setup.model)}
    settings |= {"cache_dir": tmp_path}
    for compiled in (2 * pieces, 0):
        with LLM(setup.model, **settings) as llm:
            assert_same_as_one_rank_and_peft(llm, setup)
            assert llm.speculation_stats[None].rate == 1
            stats, (worker,) = llm.compile_stats, workers()
        assert not is_running(worker)
        # One rank compiles the target for both, and rank 0 alone has the draft.
        assert (stats.pieces_compiled, stats.pieces_loaded) == (compiled, 3 * pieces - compiled)
        assert stats.fusions["fuse_expand"] >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "phi3"])
def test_nccl_as_a_group_of_one_with_collectives_in_graphs(tiny, family):
    setup = tiny(family)
    settings = TWO | {"device": "cuda", "dtype": "float32", "tensor_parallel_size": 1}
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    lookup |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    settings |= {"max_num_seqs": 16, "speculative_config": lookup, "gpu_memory_utilization": 0.02}
    all_reduce, captured = Group.all_reduce, []

    def noting(group, tensor):
        captured.append(torch.cuda.is_current_stream_capturing())
        all_reduce(group, tensor)

    setup.engine()
    with (
        mock.patch.object(EngineConfig, "is_parallel", True),
        mock.patch.object(Group, "all_reduce", noting),
        LLM(setup.model, **settings) as llm,
    ):
        assert llm.llm_engine.core.executor.group.device_backend.name() == "nccl"
        assert any(captured)
        captured.clear()
        assert_same_as_one_rank_and_peft(llm, setup)
        assert not captured
        closing = time.monotonic()
    assert time.monotonic() - closing < 20


@pytest.mark.long
@pytest.mark.parametrize(
    ("harm", "cause"),
    [("kill", r"rank 1 was killed \(Killed\)"), ("suspend", r"distributed_timeout_seconds \(2\)")],
)
def test_a_rank_that_dies_or_hangs_is_reported_and_leaves_no_orphan(llama, harm, cause):
    with LLM(llama.model, compile=False, **TWO) as llm:
        (worker,) = workers()
        generate(llm, [None], [3], scored(1))
        llm.llm_engine.core.executor.group.timeout_seconds = (
            2  # start-up and the first step need longer
        )
        getattr(worker, harm)()
        for _ in range(2):
            began = time.monotonic()
            with pytest.raises(RankError, match=cause):
                generate(llm, llama.loras, LENGTHS)
            assert time.monotonic() - began < 5
        assert not is_running(worker)


def test_a_death_that_gloo_misses_is_reported_at_once(llama):
    """It can miss one that comes as it sends. A rank that is silent, sockets open, stands in."""
    with LLM(llama.model, compile=False, distributed_timeout_seconds=60, **TWO) as llm:
        (worker,) = workers()
        processes = llm.llm_engine.core.executor.group._workers  # noqa: SLF001
        worker.suspend()
        stop, processes.stop = processes.stop, mock.Mock()
        death = threading.Timer(1, setattr, [processes, "deaths", lambda: ["rank 1 was killed"]])
        death.start()
        began = time.monotonic()
        with pytest.raises(RankError, match="rank 1 was killed"):
            generate(llm, llama.loras, LENGTHS)
    gc.collect()
    seconds = time.monotonic() - began
    stop(grace_seconds=0)
    assert seconds < 10


def test_a_rank_that_dies_while_it_starts_is_reported(llama, monkeypatch):
    monkeypatch.setattr("compiled_lora.distributed.launch.WORKER_MODULE", "no_such_module")
    with pytest.raises(RankError, match="rank 1 ended with status 1"):
        LLM(llama.model, compile=False, **TWO)


def test_a_rank_that_dies_once_connected_is_reported_at_once(llama, monkeypatch):
    connect, noted = Group.connect, {}

    def connect_and_lose_a_rank(group, device):
        connect(group, device)
        workers()[0].kill()
        while not group.failure:
            time.sleep(0.05)
        with pytest.raises(RankError):  # once the ranks have been stopped
            group.check()
        noted.update(time=time.monotonic(), folder=Path(group.store.path).parent)
        # NCCL polls the store until it is destroyed, and would wait five minutes for its file.
        assert noted["folder"].exists()

    monkeypatch.setattr(Group, "connect", connect_and_lose_a_rank)
    with pytest.raises(RankError, match="rank 1 was killed"):
        LLM(llama.model, compile=False, distributed_timeout_seconds=120, **TWO)
    assert time.monotonic() - noted["time"] < 20
    assert not noted["folder"].exists()


@pytest.mark.long
def test_ranks_end_with_a_caller_that_is_killed(llama):
    code = "import json, sys, time; from compiled_lora import LLM; "
    code += "llm = LLM(sys.argv[1], **json.loads(sys.argv[2])); print(flush=True); time.sleep(99)"
    caller = spawn("-c", code, llama.model, json.dumps(TWO | {"compile": False}))
    caller.stdout.readline()
    (worker,) = workers(caller.pid)
    caller.kill()
    caller.communicate(timeout=20)  # until the worker has closed its pipes too
    time.sleep(0.5)
    assert not is_running(worker)


@pytest.mark.long
def test_under_torchrun_with_a_rank_on_each_of_two_nodes(llama, unused_port):
    def starting(ranks):
        settings = {"device": "cpu", "compile": False, "tensor_parallel_size": ranks}
        return (
            "-m",
            "tests.runner.starting",
            llama.model,
            llama.loras[0].lora_path,
            json.dumps(settings),
        )

    shared = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", unused_port)
    first, second = (
        spawn(
            "-m",
            "torch.distributed.run",
            *shared,
            "--node-rank",
            node,
            *starting(2),
            GLOO_SOCKET_IFNAME="lo",
        )
        for node in (0, 1)
    )
    split, whole = json.loads(finish(first)), json.loads(run_python(*starting(1)))
    assert finish(second) == ""
    for (tokens, logprob), expected in zip(split["answers"], whole["answers"], strict=True):
        assert [tokens, pytest.approx(logprob, abs=1e-3)] == expected


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
