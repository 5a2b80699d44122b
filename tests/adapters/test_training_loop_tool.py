"""tools/training_loop.py, as far as it goes without a GPU."""

import torch

from compiled_lora import LLM
from tests.conftest import LONG_LIVED
from tests.test_tools import TINY
from tools import training_loop, workloads


def test_it_replaces_and_sleeps(tmp_path, monkeypatch):
    monkeypatch.setattr(training_loop, "_free_bytes", lambda: 0)
    space = workloads.Workspace("llama-8b", tmp_path, **TINY)
    model = training_loop.trainers_model(space, 16, torch.device("cpu"))
    settings = {"device": "cpu", "compile": False, "enable_sleep_mode": True}
    with LLM(space.model, **workloads.SETTINGS | LONG_LIVED | settings) as llm:
        figures = dict(training_loop.sleeps(llm, model, free_before=1))
        num_loads = llm.llm_engine.core.stats().lora_loads_total
        figures |= dict(training_loop.replacements(llm, model, num_updates=1))
        # Two dtypes, ways and goals, each with three warm-ups.
        assert llm.llm_engine.core.stats().lora_loads_total == num_loads + 8 * 4
    assert figures["same answers after 1"] == 1
    assert figures["from_peft bfloat16, to the pool, median ms"] > 0
