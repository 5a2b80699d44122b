"""The scripts in tools/, as far as they go without a GPU or a network."""

import importlib
import itertools
import math
import pkgutil
import typing

import pytest

import tools
from compiled_lora import LLM
from tools import scheduling, timeline, workloads
from tools.shapes import SHAPES

NEED_TRITON = {"candidates", "compare_attention", "problems", "tune"}
TINY = SHAPES["llama-8b"] | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 30_000,  # the prompts' ids go up to this
}


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(tools.__path__)])
def test_each_tool_imports(name):
    if name in NEED_TRITON:
        pytest.importorskip("triton")
    importlib.import_module(f"tools.{name}")


def test_each_tier_has_candidates_to_tune():
    pytest.importorskip("triton")
    from tools import tune

    for op, form in itertools.product(tune.TIERS, typing.get_args(tune.Form)):
        for tier in tune.tiers_of(op, form):
            assert all(tune.gemm_candidates(op, form, tier, is_hopper) for is_hopper in (0, 1))
            assert len(tune.shrink_candidates(op, tier)) >= 2


def test_the_hosts_work_is_timed(tmp_path):
    space = scheduling.workspace(tmp_path)
    case = scheduling.Case(num_waiting=300, num_adapters=6, num_resident=3)
    assert scheduling.step_milliseconds(space, case, num_steps=3) > 0
    assert scheduling.request_seconds(space, n=3) > 0


def test_the_workloads_run(monkeypatch, tmp_path):
    monkeypatch.setitem(SHAPES, "tiny", TINY)
    space = workloads.Workspace("tiny", tmp_path)
    on_cpu = {"device": "cpu", "dtype": "float32", "compile": False}
    with LLM(space.model, **workloads.SETTINGS | on_cpu) as llm:
        # A difference of two timings, which a busy machine can make negative.
        assert math.isfinite(workloads.decode(llm, space, size=2, adapters=2, prompt=8))
        assert workloads.prefill(llm, space, adapters=2) > 0
        assert workloads.rollouts(llm, space, size=1, max_tokens=2) > 0
        num_loads = llm.llm_engine.core.stats().lora_loads_total
        assert workloads.first_use(llm, space) > 0
        assert llm.llm_engine.core.stats().lora_loads_total == num_loads + 5


def test_a_timeline_charges_each_moment_once():
    launches = [(0, 4, "gemm"), (1, 3, "shrink"), (3, 6, "norm"), (8, 9, "gemm")]
    assert timeline.add_up([timeline.Launch(*each) for each in launches]) == {
        "gemm": (2, 7, 2),
        "shrink": (1, 0, 0),
        "norm": (1, 2, 0),
    }
