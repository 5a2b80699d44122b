"""Gets a model's spec and compiled programs: from the cache, or by probing and compiling."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from ..api.config import EngineConfig
from ..api.stats import CompileStats
from ..compiler import artifacts, triton_files
from ..compiler.cache import Cache, DamagedError, Files, key_of
from ..compiler.ingredients import Ingredients
from ..compiler.program import TOKEN_COUNT
from ..compiler.workers import CompileWorkers, compile_workers
from ..kv_cache.storage import BOUNDARY_OPS
from ..model.decoder import Decoder
from ..model.inputs import Axis, HeadInputs, StepInputs, fields_of
from ..model.spec import ModelSpec
from ..ops.layout import PAGE_SIZE
from ..scheduler.limits import Limits
from . import warmup
from .input_buffers import StepShape
from .model_runner import ModelRunner, Programs

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..compiler.build import Function

_SPEC = "spec.json"
_Inputs = TypeVar("_Inputs", StepInputs, HeadInputs)


class CacheEntry:
    """One model's place in the compile cache. A compile that is dumped passes the cache by."""

    def __init__(self, config: EngineConfig, cache: Cache, ingredients: Ingredients) -> None:
        self._config = config
        self._cache = cache
        self._ingredients = ingredients
        self._key = key_of(ingredients)

    def read_spec(self) -> ModelSpec | None:
        """The spec that was stored with the programs. `load_programs` reports any damage."""
        if self._config.debug_dump_dir is None:
            with contextlib.suppress(DamagedError, OSError):
                return ModelSpec.from_json(self._cache.read(self._key, only=_SPEC)[_SPEC])
        return None

    def load_programs(self, decoder: Decoder, limits: Limits, stats: CompileStats) -> Programs:
        """Load the programs, compiling and storing them first if need be."""
        on_gpu = decoder.device.type == "cuda"
        is_first_model = not (stats.pieces_compiled or stats.pieces_loaded)
        compiled_before = stats.pieces_compiled

        def build() -> Files:
            with compile_workers(decoder.device, self._config.tensor_parallel_size) as workers:
                files = _compile(self._config, decoder, limits, stats, workers)
                if on_gpu:
                    with stats.phase("build kernels"):
                        programs = Programs(**artifacts.load(files, BOUNDARY_OPS).programs)
                        warmup.build_kernels(decoder, limits, programs, workers)
                    files |= artifacts.into_folder("triton", triton_files.collect())
            return files | {_SPEC: decoder.spec.to_json().encode()}

        def load(files: Files) -> artifacts.Loaded:
            with stats.phase("load compiled code"):
                if on_gpu:
                    triton_files.restore(artifacts.from_folder("triton", files))
                return artifacts.load(files, BOUNDARY_OPS)

        if self._config.debug_dump_dir is not None:
            loaded = load(build())
        else:
            with stats.phase("cache"):
                loaded = self._cache.fetch(self._ingredients, build, load)
            # The key reported is the first model's, for as long as every model is stored.
            if not self._cache.holds(self._key):
                stats.cache_key = None
            elif is_first_model:
                stats.cache_key = self._key
        stats.pieces_loaded += loaded.num_pieces - (stats.pieces_compiled - compiled_before)
        for name, num_rewrites in loaded.fusions.items():
            stats.fusions[name] = stats.fusions.get(name, 0) + num_rewrites
        return Programs(**loaded.programs)


def _compile(
    config: EngineConfig,
    decoder: Decoder,
    limits: Limits,
    stats: CompileStats,
    workers: CompileWorkers | None,
) -> Files:
    # Imported here: a warm start needs none of this, and it is slow to import.
    with stats.phase("import"):
        from ..compiler.build import State, build
        from ..compiler.dump import Dump
        from ..compiler.trace import example_token_count

    num_tokens = example_token_count([*decoder.model.parameters(), *decoder.model.buffers()])
    inputs = _example_inputs(decoder, limits, num_tokens)
    shape = (num_tokens, decoder.spec.hidden_size)
    hidden_states = torch.zeros(shape, dtype=decoder.dtype, device=decoder.device)
    head_inputs = HeadInputs(hidden_states, inputs.tile_spans, inputs.tile_scales)
    functions = {
        "body": _as_function(decoder.body, inputs, decoder.layers),
        "head": _as_function(decoder.head, head_inputs),
    }
    state = State(decoder.state(), decoder.resizable_state())
    dump = None if config.debug_dump_dir is None else Dump(Path(config.debug_dump_dir).expanduser())
    return build(
        functions,
        state,
        BOUNDARY_OPS,
        config.disabled_passes,
        stats,
        dump,
        workers,
        is_batch_invariant=decoder.is_batch_invariant,
    )


def _example_inputs(decoder: Decoder, limits: Limits, num_tokens: int) -> StepInputs:
    """Bind the decoder, and make inputs that depend on no limit, so neither does its code."""
    fixed = dataclasses.replace(
        limits,
        max_num_batched_tokens=num_tokens,
        max_num_seqs=2,
        max_model_len=PAGE_SIZE,
        num_speculative_tokens=0,
    )
    runner = ModelRunner(decoder, fixed)
    plan = warmup.dummy_plan(runner, num_tokens, 2, has_lora=True)
    return StepInputs(*(view.clone() for view in runner.prepare_inputs(plan, StepShape.of(plan))))


def _as_function(
    method: Callable[[_Inputs], Tensor], example: _Inputs, layers: "Sequence[nn.Module]" = ()
) -> "Function":
    from ..compiler.build import Function

    kind = type(example)

    def call(**tensors: Tensor) -> Tensor:
        return method(kind(**tensors))

    lengths = {
        name: TOKEN_COUNT if field.axis is Axis.TOKENS else field.axis.value
        for name, field in fields_of(kind).items()
    }
    return Function(call, example._asdict(), lengths, layers)
