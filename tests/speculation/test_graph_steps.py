"""The steps that a GPU takes, on the CPU: padded shapes, whole graphs, and warming up."""

import contextlib

import pytest
import torch

from compiled_lora.runner import warmup
from tests.models import generate, scored
from tests.speculation.conftest import greedy


class Rerunning:
    """Like a CUDA graph, a replay sees only the inputs of its capture, and ends others' outputs."""

    def __init__(self):
        self.outputs, self.kinds = [], set()

    def stream(self):
        return contextlib.nullcontext()

    def capture(self, function, captured):
        names = {id(tensor): name for name, tensor in captured.items()}

        def replay(inputs):
            def on_boundary(op, arguments):
                op(*[inputs.get(names.get(id(a)), a) for a in arguments])

            for output in self.outputs:
                output.fill_(torch.nan)
            self.outputs = function(on_boundary)
            self.kinds.add("piecewise" if len(self.outputs) == 1 else "whole")
            return self.outputs

        return type("Captured", (), {"graphs": [None], "replay": staticmethod(replay)})


def test_padded_steps_give_the_same_drafts_and_answers(setup):
    loras, lengths, found = [None, *setup.loras], [5, 1, 2, 70, 150, 9, 4], []
    params = [scored(9), *(greedy(7 + 3 * index, logprobs=1) for index in range(6))]
    for has_graphs in (False, True):
        llm, recorder = setup.start("eagle3", compile=True), Rerunning()
        executor = llm.llm_engine.core.executor
        for runner in (executor.runner, executor.draft_runner) * has_graphs:
            runner.capture_graphs(
                recorder, warmup.dummy_plan(runner, 1, 1, has_lora=False), llm.compile_stats
            )
        outputs = generate(llm, loras, lengths, params)
        found.append(([o.outputs[0].token_ids for o in outputs], llm.speculation_stats))
    assert found[0] == found[1]
    assert recorder.kinds == {"whole", "piecewise"}
    for output in outputs[1:]:
        setup.oracle.assert_matches(output)


@pytest.mark.parametrize("longest", [2, 6, 512])
def test_the_largest_made_up_step_has_a_sample_for_every_draft(setup, longest):
    runner = setup.start("eagle3", max_model_len=longest).llm_engine.core.executor.runner
    plan = warmup.dummy_plan(runner, 100, runner.limits.max_num_samples, has_lora=True)
    assert len(runner.execute(plan).wait().token_ids) == 16 * 4
