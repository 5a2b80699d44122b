"""Gets the decoder's compiled programs: from the cache, or by compiling them."""

import dataclasses
from pathlib import Path

import torch

from ..compiler import artifacts, triton_files
from ..compiler.cache import Cache, Files, key_of
from ..compiler.program import Program
from ..config import EngineConfig
from ..model.decoder import Decoder
from ..ops.layout import PAGE_SIZE
from ..stats import CompileStats
from ..step import Limits
from . import cache_key, warmup
from .runner import Runner


def programs_for(
    config: EngineConfig, cache: Cache, decoder: Decoder, limits: Limits, stats: CompileStats
) -> dict[str, Program]:
    """Adds to `stats`, whose `cache_key` stays the first model's while every model is stored."""
    on_gpu, compiled_before = decoder.device.type == "cuda", stats.pieces_compiled
    is_first = not (stats.pieces_compiled or stats.pieces_loaded)

    def build() -> Files:
        files = _compile(config, decoder, limits, stats)
        if on_gpu:
            with stats.phase("build kernels"):
                warmup.build_kernels(decoder, limits, artifacts.load(files).programs)
            files |= {f"triton/{name}": data for name, data in triton_files.collect().items()}
        return files

    def load(files: Files) -> artifacts.Loaded:
        with stats.phase("load compiled code"):
            if on_gpu:
                triton_files.restore(artifacts.under("triton", files))
            return artifacts.load(files)

    # A dump shows a compile as it happens, so it cannot come from the cache.
    if config.debug_dump_dir is not None:
        loaded = load(build())
    else:
        with stats.phase("cache"):
            key = cache_key.ingredients(config, decoder.model, decoder.device, decoder.taps)
            loaded = cache.fetch(key, build, load)
            if not cache.holds(key_of(key)):
                stats.cache_key = None
            elif is_first:
                stats.cache_key = key_of(key)
    stats.pieces_loaded += loaded.pieces - (stats.pieces_compiled - compiled_before)
    for name, rewrites in loaded.fusions.items():
        stats.fusions[name] = stats.fusions.get(name, 0) + rewrites
    return loaded.programs


def _compile(config: EngineConfig, decoder: Decoder, limits: Limits, stats: CompileStats) -> Files:
    # Imported here: a warm start needs none of this, and it is slow to import.
    with stats.phase("import"):
        from ..compiler.build import Source, build
        from ..compiler.dump import Dump
        from ..compiler.trace import TOKENS

    # Example inputs that do not depend on the engine's limits, so neither does the code.
    fixed = dataclasses.replace(
        limits, step_tokens=TOKENS, step_sequences=2, sequence_tokens=PAGE_SIZE, sequence_drafts=0
    )
    runner = Runner(decoder, fixed)
    staged, _ = runner.stage(warmup.dummy_plan(runner, TOKENS, 2, adapted=True))
    inputs = {name: tensor.clone() for name, tensor in staged.inputs.items()}
    hidden = torch.zeros(TOKENS, decoder.width, dtype=decoder.dtype, device=decoder.device)
    head_inputs = {"hidden": hidden, "spans": inputs["spans"], "scales": inputs["scales"]}
    sources = {
        "body": Source(decoder.body, inputs, decoder.layers),
        "head": Source(decoder.head, head_inputs),
    }
    dump = None if config.debug_dump_dir is None else Dump(Path(config.debug_dump_dir).expanduser())
    return build(
        sources, decoder.state(), decoder.is_resizable, config.disabled_passes, stats, dump
    )
