"""Dummy steps that reach every kernel, and the peak of memory, before any request does."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import get_args

import torch

from ..adapters.store.packing import blank_adapter
from ..api.sampling_params import SamplingParams
from ..compiler.workers import CompileWorkers
from ..model.binding import quantized_weight_of
from ..model.decoder import Decoder
from ..scheduler.limits import Limits
from ..scheduler.plan import (
    Chunk,
    CountRoute,
    CountUpdate,
    PlacedAdapter,
    PromptScore,
    Sample,
    StepPlan,
)
from .model_runner import ModelRunner, Programs

_EVERY_OPTION = SamplingParams(
    top_k=2, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1
)


def dummy_plan(runner: ModelRunner, num_tokens: int, num_seqs: int, *, has_lora: bool) -> StepPlan:
    """A step on page 0 of `num_seqs` - 1 decodes and a prompt, or several if that is too long."""
    sites = runner.decoder.lora_sites
    uploads = [blank_adapter(sites, runner.decoder.dtype)] if has_lora and sites else []
    paging = runner.limits.paging
    tile_span = range(len(uploads))
    chunks = [
        Chunk([0] * length, 0, [0] * paging.pages_for(length) * len(paging.windows), tile_span)
        for length in _dummy_lengths(runner.limits, num_tokens, num_seqs)
    ]
    return StepPlan(
        chunks=chunks,
        samples=[Sample(row) for row in range(len(chunks))],
        adapters=[PlacedAdapter(upload.placement, 1.0) for upload in uploads],
        uploads=uploads,
    )


def build_kernels(
    decoder: Decoder,
    limits: Limits,
    programs: Programs | None,
    workers: CompileWorkers | None = None,
) -> None:
    """Build and load each kernel that any limits could need, so that one entry serves all."""
    from ..ops.kernels import gpu

    most = _tier_starts(decoder)[-1]
    widest = dataclasses.replace(
        limits,
        max_num_batched_tokens=most,
        max_num_seqs=most,
        max_model_len=2,
        num_speculative_tokens=0,
    )
    runner = ModelRunner(decoder, widest, _abridged(programs))
    with gpu.building(workers.submit if workers else None) as kernels:
        for plan in _plans_for_every_kernel(runner):
            runner.execute_model(plan)
        runner.execute(dummy_plan(runner, 1, 1, has_lora=False))  # the sampler has one build
    gpu.load(kernels, decoder.device)


def profile_step(decoder: Decoder, limits: Limits, programs: Programs | None) -> int:
    """Run every kernel once, then the largest step with all of sampling. Returns its peak bytes."""
    runner = ModelRunner(decoder, limits, _abridged(programs))
    for plan in _plans_for_every_kernel(runner):
        runner.execute(plan)
    runner = ModelRunner(decoder, dataclasses.replace(limits, num_count_slots=1), programs)
    plan = dummy_plan(runner, limits.max_num_batched_tokens, limits.max_num_samples, has_lora=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runner.execute(_with_every_option(plan)).wait()
    return torch.cuda.max_memory_allocated() - before


def _with_every_option(plan: StepPlan) -> StepPlan:
    """A plan whose samples each have biases of their own, and whose rows are scored too."""
    samples = [
        Sample(each.row, dataclasses.replace(_EVERY_OPTION), counts=CountRoute(slot=0))
        for each in plan.samples
    ]
    return dataclasses.replace(
        plan,
        samples=samples,
        count_updates=[CountUpdate(0, prompt_token_ids=[0], output_token_ids=[0])],
        prompt_scores=[PromptScore(0, [0] * len(samples), num_logprobs=1)],
    )


def _dummy_lengths(limits: Limits, num_tokens: int, num_seqs: int) -> list[int]:
    lengths = [1] * (num_seqs - 1)
    while (num_missing := num_tokens - sum(lengths)) > 0:
        if len(lengths) == limits.max_num_samples:  # so a decode must make way for a prompt
            if lengths[0] == limits.max_model_len:
                break
            num_missing += lengths.pop(0)
        lengths.append(min(num_missing, limits.max_model_len))
    return lengths


def _plans_for_every_kernel(runner: ModelRunner) -> Iterator[StepPlan]:
    """Steps that between them launch each kernel that the runner's limits allow."""
    max_tokens = runner.limits.max_num_batched_tokens
    max_seqs = runner.limits.max_num_samples
    for num_tokens in _tier_starts(runner.decoder):
        if num_tokens <= max_tokens:
            for has_lora in (True, False) if runner.decoder.lora_sites else (False,):
                # As many sequences as can be, which takes the head through its settings too.
                yield dummy_plan(runner, num_tokens, min(num_tokens, max_seqs), has_lora=has_lora)
    # Prefill attention, and decode with so many sequences that no context is split.
    shortest_prefill = runner.limits.num_speculative_tokens + 2
    yield dummy_plan(runner, min(shortest_prefill, max_tokens), 1, has_lora=False)
    yield dummy_plan(runner, max_seqs, max_seqs, has_lora=False)
    if runner.decoder.spec.has_two_way_layers:
        plan = dummy_plan(runner, 1, 1, has_lora=False)
        yield dataclasses.replace(plan, chunks=[plan.chunks[0]._replace(two_way_spans=[range(1)])])


def _tier_starts(decoder: Decoder) -> list[int]:
    """The token counts at which some kernel changes its settings."""
    from ..ops.kernels import tuning
    from ..ops.kernels.gpu import Gpu

    is_quantized = any(map(quantized_weight_of, decoder.model.parameters()))
    forms: Sequence[tuning.Form] = get_args(tuning.Form) if is_quantized else ["dense"]

    def starts(op: tuning.Op) -> set[int]:
        gpu = Gpu.of(decoder.device)
        return {n for form in forms for n in tuning.tier_starts(gpu, decoder.dtype, op, form)}

    counts = starts("linear") | starts("swiglu")
    for num_experts, top_k in decoder.spec.routings:
        counts |= starts("gate")
        counts |= {(rows - 1) * num_experts // top_k + 1 for rows in starts("experts")}
    return sorted(counts)


def _abridged(programs: Programs | None) -> Programs | None:
    return programs and Programs(programs.body.abridged(), programs.head.abridged())
