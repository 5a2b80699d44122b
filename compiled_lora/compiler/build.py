"""From functions of tensors to programs: trace, split, and compile each distinct piece."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import NamedTuple

from torch import SymInt, Tensor, fx, nn

from ..api.config import not_batch_invariant
from ..api.stats import CompileStats
from ..errors import ConfigError, UnsupportedModelError
from ..passes import GPU_ONLY, PASSES, Pipeline
from . import artifacts, internals
from .cache import Files
from .dump import Dump
from .pieces import Compiled, as_job, compile_piece
from .program import TOKEN_COUNT, BoundaryOp, Call
from .split import FakeValue, Piece, split
from .trace import trace
from .workers import CompileWorkers

# Inductor picks its kernels' blocks and index width for these. A buffer may pass 2**31 elements.
_TYPICAL_TOKENS = 256
_TYPICAL_LENGTH = 2**31


class Function(NamedTuple):
    """A function to compile, whose keyword arguments and result are tensors."""

    call: Callable[..., Tensor]
    example_inputs: Mapping[str, Tensor]
    input_lengths: Mapping[str, str]
    """For each input, a name for its dynamic first size. TOKEN_COUNT is the number of rows."""
    layers: Sequence[nn.Module] = ()
    """Modules that it calls and that may be alike, so that they need be traced only once."""


class State(NamedTuple):
    """The tensors that the functions read besides their inputs: weights and caches."""

    tensors: Mapping[str, Tensor]
    lengths: Mapping[str, str]
    """For those whose first size is dynamic, a name for it. Layers share pieces by equal names."""


class _Job(NamedTuple):
    """A piece to compile."""

    piece: Piece
    first_call: Call
    num_tokens: SymInt
    in_worker: Future[Compiled | None] | None


def build(
    functions: Mapping[str, Function],
    state: State,
    boundary_ops: Mapping[str, BoundaryOp],
    disabled_passes: Collection[str],
    stats: CompileStats,
    dump: Dump | None = None,
    workers: CompileWorkers | None = None,
    *,
    is_batch_invariant: bool = False,
) -> Files:
    """Compile each function into a program of the same name, which `artifacts.load` reads.

    With `workers`, a function's pieces compile side by side, while the next is traced.
    """
    on_cpu = all(tensor.is_cpu for tensor in state.tensors.values())
    disabled = [*disabled_passes, *(GPU_ONLY if on_cpu else ())]
    if on_cpu and not internals.has_cpp_compiler():
        advice = "install g++, or pass compile=False (--no-compile)"
        raise ConfigError(f"compiling for the CPU needs a C++ compiler: {advice}")
    with stats.phase("trace"), dump.bytecode() if dump else nullcontext():
        programs = {}
        jobs = {}
        for name, function in functions.items():
            graph = _trace(function, state)
            with stats.phase("compile"), internals.size_one_is_not_special():
                symbols = internals.Symbols()
                num_tokens = symbols.size(TOKEN_COUNT, _TYPICAL_TOKENS)
                fakes = _fake_values(function, state, symbols, num_tokens)
                calls, pieces = split(graph, fakes, symbols, boundary_ops, prefix=name)
                programs[name] = calls
                if dump:
                    dump.graph(name, graph, calls)
                for key, piece in pieces.items():
                    job = as_job(piece, num_tokens, disabled) if workers and not dump else None
                    future = workers.submit(job, uses_device=True) if workers and job else None
                    call = next(call for call in calls if call.target == key)
                    jobs[key] = _Job(piece, call, num_tokens, future)
        stats.traces += 1

    with stats.phase("compile"):
        compiled = {key: _finish(job, disabled, dump) for key, job in jobs.items()}
        stats.pieces_compiled += len(compiled)
    if any(each.fixes_tokens for each in compiled.values()):
        reason = "the model's code fixes the number of tokens: use compile=False"
        raise UnsupportedModelError(reason)
    products = [name for each in compiled.values() for name in each.library_products]
    if is_batch_invariant and products:
        reason = f"the model's code calls {products[0]}, whose kernel follows the size of the batch"
        raise not_batch_invariant(reason)
    return artifacts.save(
        programs,
        pieces={key: each.data for key, each in compiled.items()},
        libraries={n: data for each in compiled.values() for n, data in each.libraries.items()},
        fusions={name: sum(each.rewrites[name] for each in compiled.values()) for name in PASSES},
    )


def _finish(job: _Job, disabled_passes: Collection[str], dump: Dump | None) -> Compiled:
    """Wait for a piece's worker or, if none has begun it or could do it, compile it here."""
    if job.in_worker and not job.in_worker.cancel() and (compiled := job.in_worker.result()):
        return compiled
    passes = Pipeline(disabled_passes, keeps_source=dump is not None)
    graph = job.piece.module.graph
    with dump.piece(graph, job.first_call, passes.reports) if dump else nullcontext():
        return compile_piece(job.piece, job.num_tokens, passes)


def _trace(function: Function, state: State) -> fx.Graph:
    with_tokens = next(n for n, length in function.input_lengths.items() if length == TOKEN_COUNT)
    num_tokens = len(function.example_inputs[with_tokens])
    return trace(function.call, function.example_inputs, state.tensors, num_tokens, function.layers)


def _fake_values(
    function: Function, state: State, symbols: internals.Symbols, num_tokens: SymInt
) -> dict[str, FakeValue]:
    """A fake of every value that the function's graph may take, by name."""
    sizes = {TOKEN_COUNT: num_tokens}
    fakes: dict[str, FakeValue] = {TOKEN_COUNT: num_tokens}
    by_kind: dict[Hashable, Tensor] = {}  # fakes are slow to make, and layers are alike
    for tensors, lengths, typical in (
        (function.example_inputs, function.input_lengths, _TYPICAL_TOKENS),
        (state.tensors, state.lengths, _TYPICAL_LENGTH),
    ):
        for name, tensor in tensors.items():
            length = lengths.get(name)
            kind = (length, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            if kind not in by_kind:
                shape: list[int | SymInt] = list(tensor.shape)
                if length:
                    if length not in sizes:
                        sizes[length] = symbols.size(length, typical)
                    shape[0] = sizes[length]
                by_kind[kind] = symbols.like(tensor, shape)
            fakes[name] = by_kind[kind]
    return fakes
