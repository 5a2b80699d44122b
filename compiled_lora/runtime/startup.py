"""Start-up: load, compile, measure a step's memory, allocate the rest, and capture graphs."""

import dataclasses

import torch

from ..adapters.packing import blank_adapter
from ..adapters.pool import STEP_TILES
from ..compiler.build import Source, build
from ..compiler.graphs import Recorder
from ..compiler.program import Program
from ..compiler.trace import TOKENS
from ..config import EngineConfig
from ..model import load
from ..model.decoder import Decoder
from ..ops.layout import MAX_RANK, PAGE_SIZE, TILE_RANK
from ..passes import Pipeline
from ..stats import CompileStats
from ..step import Limits
from . import memory, warmup
from .runner import Runner


def start(config: EngineConfig, device: torch.device, stats: CompileStats) -> Runner:
    passes = Pipeline(config.disabled_passes)
    with stats.phase("load weights"):
        model_config = load.load_config(config)
        longest = _longest_sequence(config, getattr(model_config, "max_position_embeddings", None))
        dtype = load.choose_dtype(config.dtype, model_config, device)
        model = load.load_model(config, model_config, device, dtype)
        decoder = Decoder(model, lora=config.enable_lora)
        limits = _trial_limits(config, decoder, longest)
    programs = _compile(decoder, limits, passes, stats) if config.compile else None

    def runner_for(limits: Limits) -> Runner:
        runner = Runner(decoder, limits)
        if programs:
            runner.use(programs)
        return runner

    step_bytes = 0
    if device.type == "cuda":
        recorder = Recorder(device)
        with recorder.stream():
            step_bytes = _warm_up(runner_for(limits), stats)
    with stats.phase("allocate"):
        free = memory.free_bytes(config, decoder, step_bytes)
        runner = runner_for(memory.size_pools(config, decoder, limits, free))
    if device.type == "cuda" and config.compile and config.cuda_graphs:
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
    return Limits(
        step_tokens=tokens,
        step_sequences=min(config.max_num_seqs, tokens),
        step_tiles=STEP_TILES if config.enable_lora else 0,
        step_adapters=config.max_loras,
        sequence_tokens=longest,
        sequence_tiles=MAX_RANK // TILE_RANK,
        page_size=PAGE_SIZE,
        pages=0,
        pool_size=blank_adapter(decoder.linears).size if config.enable_lora else 0,
    )


def _compile(
    decoder: Decoder, limits: Limits, passes: Pipeline, stats: CompileStats
) -> dict[str, Program]:
    # Example inputs that do not depend on the engine's limits, so neither does the code.
    fixed = {"step_tokens": TOKENS, "step_sequences": 2, "sequence_tokens": 2 * PAGE_SIZE}
    runner = Runner(decoder, dataclasses.replace(limits, **fixed))
    staged, _ = runner.stage(warmup.dummy_plan(runner, TOKENS, 2, adapted=True))
    inputs = {name: tensor.clone() for name, tensor in staged.inputs.items()}
    width = decoder.model.get_output_embeddings().in_features
    hidden = torch.zeros(TOKENS, width, dtype=decoder.dtype, device=decoder.device)
    head_inputs = {"hidden": hidden, "spans": inputs["spans"], "scales": inputs["scales"]}
    sources = {
        "body": Source(decoder.body, inputs, decoder.layers),
        "head": Source(decoder.head, head_inputs),
    }
    return build(sources, decoder.state(), decoder.is_resizable, passes, stats)


def _warm_up(runner: Runner, stats: CompileStats) -> int:
    """Returns the most memory that a step needs."""
    with stats.phase("build kernels"):
        warmup.build_kernels(runner)
    with stats.phase("warm up"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        warmup.warm_up(runner)
        return torch.cuda.max_memory_allocated() - before
