"""Made-up steps that reach every kernel and the peak of memory before any request does."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch

from ..adapters.packing import blank_adapter
from ..compiler.program import Program
from ..model.decoder import Decoder
from ..ops.layout import PAGE_SIZE
from ..request import SamplingParams
from ..step import Limits, Placement, Plan, Sample, Span
from .runner import Runner

_EVERYTHING = SamplingParams(
    top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1
)


def dummy_plan(runner: Runner, tokens: int, sequences: int, *, adapted: bool) -> Plan:
    """`sequences` - 1 decodes and one prompt, or several if it would be too long. All on page 0."""
    longest = runner.limits.sequence_tokens
    lengths = [1] * (sequences - 1)
    while (missing := tokens - sum(lengths)) > 0:
        if len(lengths) == runner.limits.step_samples:
            if lengths[0] == longest:
                break
            missing += lengths.pop(0)
        lengths.append(min(missing, longest))
    sites = runner.decoder.targets.sites
    uploads = [blank_adapter(sites, runner.decoder.dtype)] if adapted and sites else []
    placements = [Placement(upload.adapter, upload.start) for upload in uploads]
    tiles = (0, len(placements))
    spans = [Span([0] * n, 0, [0] * -(-n // PAGE_SIZE), tiles) for n in lengths]
    samples = [Sample(row) for row in range(len(spans))]
    return Plan(spans, samples, (), placements, [1.0] * len(placements), uploads)


def _kernel_plans(runner: Runner) -> Iterator[Plan]:
    """Steps that between them launch each kernel that the runner's limits allow."""
    limits = runner.limits
    for tokens in _tier_starts(runner.decoder):
        if tokens <= limits.step_tokens:
            for adapted in (True, False) if runner.decoder.targets.sites else (False,):
                # As many requests as can be, which takes the head through its settings too.
                yield dummy_plan(runner, tokens, min(tokens, limits.step_samples), adapted=adapted)
    # Prefill attention, and decode with so many requests that no context is split.
    yield dummy_plan(runner, min(limits.sequence_drafts + 2, limits.step_tokens), 1, adapted=False)
    yield dummy_plan(runner, limits.step_samples, limits.step_samples, adapted=False)


def _tier_starts(decoder: Decoder) -> list[int]:
    from ..ops.kernels import gpu, tuning

    starts = functools.partial(tuning.tier_starts, gpu.describe(decoder.device), decoder.dtype)
    tokens = starts("linear") | starts("swiglu")
    for experts, chosen in decoder.routing:
        tokens |= starts("gate") | {
            (rows - 1) * experts // chosen + 1 for rows in starts("experts")
        }
    return sorted(tokens)


def build_kernels(decoder: Decoder, limits: Limits, programs: Mapping[str, Program] | None) -> None:
    """Build and load each kernel that any limits could need, so that one entry serves all."""
    from ..ops.kernels import gpu

    most = _tier_starts(decoder)[-1]
    widest = dataclasses.replace(
        limits, step_tokens=most, step_sequences=most, sequence_tokens=2, sequence_drafts=0
    )
    runner = Runner(decoder, widest, _abridged(programs))
    with gpu.building() as kernels:
        for plan in _kernel_plans(runner):
            runner.launch(plan)
    gpu.load(kernels, decoder.device)


def _abridged(programs: Mapping[str, Program] | None) -> dict[str, Program]:
    return {name: program.abridged() for name, program in (programs or {}).items()}


def measure_step(decoder: Decoder, limits: Limits, programs: Mapping[str, Program] | None) -> int:
    """Run every kernel once, then the largest step with all of sampling. Returns its peak bytes."""
    runner = Runner(decoder, limits, _abridged(programs))
    for plan in _kernel_plans(runner):
        runner.launch(plan)
    runner = Runner(decoder, limits, programs)
    plan = dummy_plan(runner, limits.step_tokens, limits.step_samples, adapted=True)
    samples = [s._replace(params=_EVERYTHING, prompt=[0], output=[0]) for s in plan.samples]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runner.launch(dataclasses.replace(plan, samples=samples)).result()
    return torch.cuda.max_memory_allocated() - before
