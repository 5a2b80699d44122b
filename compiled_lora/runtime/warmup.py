"""Made-up steps that reach every kernel and the peak of memory before any request does."""

import dataclasses
from collections.abc import Iterator

from ..adapters.packing import blank_adapter
from ..ops.layout import PAGE_SIZE
from ..request import SamplingParams
from ..step import Placement, Plan, Sample, Span
from .runner import Runner

_GREEDY = SamplingParams(temperature=0)
_EVERYTHING = SamplingParams(
    top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1
)


def dummy_plan(runner: Runner, tokens: int, sequences: int, *, adapted: bool) -> Plan:
    """`sequences` - 1 decodes and one prompt, or several if it would be too long. All on page 0."""
    longest = runner.limits.sequence_tokens
    lengths = [1] * (sequences - 1)
    while (missing := tokens - sum(lengths)) > 0:
        if len(lengths) == runner.limits.step_sequences:
            if lengths[0] == longest:
                break
            missing += lengths.pop(0)
        lengths.append(min(missing, longest))
    placements = []
    if adapted and runner.decoder.linears:
        placements = [Placement(blank_adapter(runner.decoder.linears), 0)]
    tiles = (0, len(placements))
    spans = [Span([0] * n, 0, [0] * -(-n // PAGE_SIZE), tiles) for n in lengths]
    samples = [Sample(row, _GREEDY) for row in range(len(spans))]
    return Plan(spans, samples, (), placements, [1.0] * len(placements), placements)


def _kernel_plans(runner: Runner) -> Iterator[Plan]:
    from ..ops.kernels import gpu, tuning

    limits = runner.limits
    tiers = tuning.token_tiers(gpu.describe(runner.decoder.device), runner.decoder.dtype)
    for tokens in sorted({min(tier, limits.step_tokens) for tier in (1, 2, *tiers)}):
        for adapted in (True, False) if runner.decoder.linears else (False,):
            # As many requests as can be, which takes the head through its settings too.
            sequences = min(tokens, limits.step_sequences)
            yield dummy_plan(runner, tokens, 1 if tokens == 2 else sequences, adapted=adapted)
    yield dummy_plan(runner, limits.step_sequences, limits.step_sequences, adapted=False)


def build_kernels(runner: Runner) -> None:
    from ..ops.kernels import gpu

    with gpu.building():
        for plan in _kernel_plans(runner):
            runner.launch(plan)


def warm_up(runner: Runner) -> None:
    """Run every kernel once, then the largest step with every kind of sampling."""
    for plan in _kernel_plans(runner):
        runner.launch(plan)
    limits = runner.limits
    plan = dummy_plan(runner, limits.step_tokens, limits.step_sequences, adapted=True)
    samples = [s._replace(params=_EVERYTHING, prompt=[0], output=[0]) for s in plan.samples]
    runner.launch(dataclasses.replace(plan, samples=samples)).result()
