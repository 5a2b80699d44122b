"""Start-up: load, compile, measure a step's memory, allocate the rest, and capture graphs."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from ..adapters.packing import blank_adapter
from ..adapters.pool import STEP_TILES
from ..compiler import triton_files
from ..compiler.cache import Cache
from ..compiler.graphs import Recorder
from ..compiler.program import Program
from ..config import EngineConfig
from ..decoding.ngram import NgramProposer
from ..model import load
from ..model.decoder import Decoder
from ..model.lineup import load_lineup
from ..ops.layout import MAX_RANK, PAGE_SIZE, TILE_RANK
from ..passes import check_names
from ..ranks.group import Group
from ..scheduling.draft_policy import DraftPolicy
from ..scheduling.speculation import Speculation
from ..speculative_config import SpeculativeConfig
from ..stats import CompileStats
from ..step import Limits, Proposer
from ..targets import Targets
from . import memory, warmup
from .advice import advising
from .compilation import programs_for
from .costs import step_seconds
from .proposers import EagleProposer, ModelProposer
from .runner import Runner

logger = logging.getLogger(__name__)


class Started(NamedTuple):
    runner: Runner
    speculation: Speculation | None
    targets: Targets
    """Of the whole model, not of a rank's share."""


@advising()
def start(
    config: EngineConfig,
    model_config: Any,
    device: torch.device,
    stats: CompileStats,
    group: Group | None = None,
) -> Started:
    """Ranks work alone until their pools are sized."""
    if rank := group.rank if group else 0:
        config = dataclasses.replace(config, debug_dump_dir=None)
    cache = Cache(config.cache_dir) if config.compile else None
    check_names(config.disabled_passes)
    if device.type == "cuda":
        from ..ops.kernels import gpu

        gpu.prepare_in_background()
    limits = _step_limits(config, device, _positions(model_config))
    with stats.phase("load weights"):
        dtype = load.choose_dtype(config.dtype, model_config, device)
        lineup = load_lineup(config, model_config, device, dtype, rank)
        decoders = [member.decoder() for member in lineup]
    if sites := decoders[0].targets.sites:
        limits = dataclasses.replace(limits, pool_size=blank_adapter(sites, dtype).adapter.size)

    recorder = Recorder(device) if device.type == "cuda" else None
    programs, step_bytes = [], 0
    with ExitStack() as stack:
        if recorder and cache:
            stack.enter_context(triton_files.private_cache())
        if recorder:
            stack.enter_context(recorder.stream())
        for member, decoder in zip(lineup, decoders, strict=True):
            own = _limits_for(decoder, limits)
            programs.append(
                programs_for(member.config, cache, decoder, own, stats) if cache else None
            )
            if recorder:
                step_bytes += _warm_up(decoder, own, programs[-1], stats)
    if group:
        with stats.phase("connect ranks"):
            group.connect(device)
    with stats.phase("allocate"):
        free = memory.free_bytes(config, decoders, step_bytes)
        limits = memory.size_pools(config, decoders, limits, free)
        limits = _smallest(group.exchange(limits)) if group else limits
        runners = [
            Runner(decoder, _limits_for(decoder, limits), compiled, None if index else group)
            for index, (decoder, compiled) in enumerate(zip(decoders, programs, strict=True))
        ]
    if recorder and config.compile and config.cuda_graphs:
        with stats.phase("capture graphs"), recorder.stream():
            for runner in runners:
                plan = warmup.dummy_plan(runner, 1, 1, adapted=False)
                stats.graphs_captured += runner.capture_graphs(recorder, plan)
    if group:
        for other in group.exchange(stats)[1:]:
            stats.add_rank(other)
    speculative, whole, targets = config.speculative_config, lineup[0].whole, decoders[0].targets
    speculation = _speculation(speculative, *runners) if speculative and not rank else None
    return Started(runners[0], speculation, whole.targets(targets) if whole else targets)


def _smallest(limits: Sequence[Limits]) -> Limits:
    sizes = ("pages", "pool_size", "sequence_tokens")
    return dataclasses.replace(
        limits[0], **{n: min(getattr(each, n) for each in limits) for n in sizes}
    )


def _warm_up(
    decoder: Decoder, limits: Limits, programs: Mapping[str, Program] | None, stats: CompileStats
) -> int:
    if not programs:
        with stats.phase("build kernels"):
            warmup.build_kernels(decoder, limits, None)
    with stats.phase("warm up"):
        return warmup.measure_step(decoder, limits, programs)


def _speculation(
    config: SpeculativeConfig, target: Runner, draft: Runner | None = None
) -> Speculation:
    proposer: Proposer
    if draft is None:
        proposer = NgramProposer(config.lookup_lengths)
    elif config.method == "eagle3":
        proposer = EagleProposer(draft, target)
    else:
        proposer = ModelProposer(draft, target.decoder.vocab_size)
    if proposer.longest < target.limits.sequence_tokens:
        logger.warning("drafting stops at %d tokens, the draft's context length", proposer.longest)
    seconds = step_seconds(target.decoder, draft.decoder if draft else None)
    policy = DraftPolicy(config.num_speculative_tokens, seconds if config.adaptive else None)
    return Speculation(proposer, policy, target.limits)


def _positions(model_config: Any) -> int | None:
    return getattr(model_config.get_text_config(), "max_position_embeddings", None)


def _longest_sequence(config: EngineConfig, positions: int | None) -> int:
    longest = config.max_model_len or positions
    if longest is None:
        raise ValueError("the model's config gives no context length: set max_model_len")
    if positions is not None and longest > positions:
        raise ValueError(f"max_model_len is {longest}, but the model has {positions} positions")
    return longest


def _step_limits(config: EngineConfig, device: torch.device, positions: int | None) -> Limits:
    """The final limits on a step, but no pools yet."""
    tokens = config.max_num_batched_tokens or (8192 if device.type == "cuda" else 2048)
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    if drafts and (rows := config.max_num_seqs * (drafts + 1)) > tokens:
        raise ValueError(
            f"max_num_seqs ({config.max_num_seqs}) x (num_speculative_tokens ({drafts}) + 1) "
            f"exceeds max_num_batched_tokens ({tokens}): raise max_num_batched_tokens to {rows}, "
            "or lower max_num_seqs or num_speculative_tokens"
        )
    return Limits(
        step_tokens=tokens,
        step_sequences=min(config.max_num_seqs, tokens),
        step_tiles=STEP_TILES if config.enable_lora else 0,
        step_adapters=config.max_loras,
        sequence_tokens=_longest_sequence(config, positions),
        sequence_tiles=MAX_RANK // TILE_RANK,
        page_size=PAGE_SIZE,
        pages=0,
        pool_size=0,
        sequence_drafts=drafts,
    )


def _limits_for(decoder: Decoder, limits: Limits) -> Limits:
    """A draft takes no adapters, and may have fewer positions than its target."""
    longest = min(
        _positions(decoder.model.config) or limits.sequence_tokens, limits.sequence_tokens
    )
    limits = dataclasses.replace(limits, sequence_tokens=longest)
    return (
        limits if decoder.targets.sites else dataclasses.replace(limits, step_tiles=0, pool_size=0)
    )
