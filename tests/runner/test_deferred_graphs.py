"""When each CUDA graph is captured. On the CPU, a stand-in reruns the steps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from compiled_lora import LLM, AsyncLLM
from compiled_lora.runner import warmup
from compiled_lora.runner.cuda_graphs import GraphDispatcher
from compiled_lora.runner.executor import Executor
from compiled_lora.utils import cuda_driver
from tests.conftest import CPU
from tests.devices import DEVICES
from tests.models import generate
from tests.speculation.test_graph_steps import Rerunning
from tests.watching import spying_on


@pytest.fixture
def untouched_gpu(monkeypatch):
    """As in a new process, whatever earlier tests have done."""
    monkeypatch.setattr(cuda_driver, "is_in_use", lambda: False)


@pytest.mark.usefixtures("untouched_gpu")
@pytest.mark.parametrize("device", DEVICES)
def test_a_lone_request_captures_what_it_needs_and_a_batch_the_rest(llama, device):
    settings = CPU | {"device": device, "dtype": "float32", "kv_cache_memory_bytes": 2**24}
    with LLM(llama.model, max_loras=2, max_lora_rank=64, **settings) as llm:
        runner = llm.llm_engine.core.executor.runner
        if device == "cpu":
            plan = warmup.dummy_plan(runner, 1, 1, has_lora=False)
            runner.capture_graphs(Rerunning(), plan, llm.compile_stats)

        def sizes():
            return [(key.shape.num_tokens, key.is_full) for key in runner.cuda_graphs]

        assert sizes() == [(100, False), (100, True)]
        with ThreadPoolExecutor(1) as other_thread:
            outputs = other_thread.submit(generate, llm, llama.loras[:1], [20]).result()
        assert sizes()[2:] == [(32, False), (1, True)]
        outputs += generate(llm, [llama.loras[0], None], [3, 40])
        assert runner.cuda_graphs.keys() == {*GraphDispatcher(runner.limits).keys_to_capture()}
        graphs = [graph for each in runner.cuda_graphs.values() for graph in each.graphs]
        assert llm.compile_stats.graphs_captured == len(graphs) > 0
    for output in outputs:
        llama.oracle.assert_matches(output)


def test_an_engine_beside_other_work_on_the_gpu_leaves_no_graph_to_its_steps(llama):
    with (
        mock.patch.object(torch.cuda, "is_initialized", return_value=True),
        spying_on(Executor, "capture_remaining_graphs") as capture,
    ):
        LLM(llama.model, compile=False, **CPU).close()
    assert capture.called


@pytest.mark.usefixtures("untouched_gpu")
def test_an_engine_that_serves_leaves_no_graph_to_its_requests(llama):
    with spying_on(Executor, "capture_remaining_graphs") as capture:
        LLM(llama.model, compile=False, **CPU).close()
        assert not capture.called
        asyncio.run(AsyncLLM(llama.model, compile=False, **CPU).close())
        assert capture.called
