"""Start-up: load, compile, measure a step's memory, allocate the rest, and capture graphs."""

from contextlib import nullcontext
from typing import Any

import torch

from ..adapters.packing import blank_adapter
from ..adapters.pool import STEP_TILES
from ..compiler import triton_files
from ..compiler.cache import Cache
from ..compiler.graphs import Recorder
from ..config import EngineConfig
from ..model import load
from ..model.decoder import Decoder
from ..ops.layout import MAX_RANK, PAGE_SIZE, TILE_RANK
from ..passes import check_names
from ..stats import CompileStats
from ..step import Limits
from . import memory, warmup
from .compilation import programs_for
from .runner import Runner


def start(
    config: EngineConfig, model_config: Any, device: torch.device, stats: CompileStats
) -> Runner:
    cache = Cache(config.cache_dir) if config.compile else None
    check_names(config.disabled_passes)
    if device.type == "cuda":
        from ..ops.kernels import gpu

        gpu.prepare_in_background()
    text = model_config.get_text_config()
    longest = _longest_sequence(config, getattr(text, "max_position_embeddings", None))
    with stats.phase("load weights"):
        dtype = load.choose_dtype(config.dtype, model_config, device)
        model = load.load_model(config, model_config, device, dtype)
        decoder = Decoder(model, lora=config.enable_lora)
    limits = _trial_limits(config, decoder, longest)

    def allocate(step_bytes: int) -> Runner:
        with stats.phase("allocate"):
            free = memory.free_bytes(config, decoder, step_bytes)
            return Runner(decoder, memory.size_pools(config, decoder, limits, free), programs)

    if device.type == "cpu":
        programs = programs_for(config, cache, decoder, limits, stats) if cache else None
        return allocate(0)

    recorder = Recorder(device)
    with triton_files.private_cache() if cache else nullcontext(), recorder.stream():
        programs = programs_for(config, cache, decoder, limits, stats) if cache else None
        if not programs:
            with stats.phase("build kernels"):
                warmup.build_kernels(decoder, limits, None)
        with stats.phase("warm up"):
            step_bytes = warmup.measure_step(Runner(decoder, limits, programs))
    runner = allocate(step_bytes)
    if config.compile and config.cuda_graphs:
        with stats.phase("capture graphs"), recorder.stream():
            plan = warmup.dummy_plan(runner, 1, 1, adapted=False)
            stats.graphs_captured += runner.capture_graphs(recorder, plan)
    return runner


def _longest_sequence(config: EngineConfig, positions: int | None) -> int:
    longest = config.max_model_len or positions
    if longest is None:
        raise ValueError("the model's config gives no context length: set max_model_len")
    if positions is not None and longest > positions:
        raise ValueError(f"max_model_len is {longest}, but the model has {positions} positions")
    return longest


def _trial_limits(config: EngineConfig, decoder: Decoder, longest: int) -> Limits:
    """The final limits on a step, with pools only large enough for made-up ones."""
    tokens = config.max_num_batched_tokens or (8192 if decoder.device.type == "cuda" else 2048)
    sites = decoder.targets.sites
    return Limits(
        step_tokens=tokens,
        step_sequences=min(config.max_num_seqs, tokens),
        step_tiles=STEP_TILES if config.enable_lora else 0,
        step_adapters=config.max_loras,
        sequence_tokens=longest,
        sequence_tiles=MAX_RANK // TILE_RANK,
        page_size=PAGE_SIZE,
        pages=0,
        pool_size=blank_adapter(sites, decoder.dtype).adapter.size if sites else 0,
    )
