"""From functions of tensors to programs: trace, split, and compile each distinct piece."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch import SymInt, Tensor, fx, nn

from ..api.stats import CompileStats
from ..errors import ConfigError, UnsupportedModelError
from ..passes import GPU_ONLY, Pipeline
from . import artifacts, internals
from .cache import Files
from .dump import Dump
from .program import TOKEN_COUNT, BoundaryOp
from .split import FakeValue, split
from .trace import trace

_INDUCTOR = {
    # Timing-based choices would change the order of sums, and so the output, between processes.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "shape_padding": False,
    # It would allocate every input at its typical size.
    "triton.autotune_at_compile_time": False,
    # A split chosen for a few rows would be wrong for thousands.
    "split_reductions": False,
    # A long name sends a kernel to the launcher that needs a C compiler.
    "triton.descriptive_names": False,
    # In decode a launch costs more than repeated arithmetic, so fuse more than Inductor would:
    # the sum over a token's experts, and a norm's choice of weight.
    "unroll_reductions_threshold": 9,
    "realize_reads_threshold": 8,
    "realize_opcount_threshold": 200,
    "realize_acc_reads_threshold": 32,
    "cpp.dynamic_threads": True,
}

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


def build(
    functions: Mapping[str, Function],
    state: State,
    boundary_ops: Mapping[str, BoundaryOp],
    disabled_passes: Collection[str],
    stats: CompileStats,
    dump: Dump | None = None,
) -> Files:
    """Compile each function into a program of the same name, which `artifacts.load` reads."""
    on_cpu = all(tensor.is_cpu for tensor in state.tensors.values())
    passes = Pipeline([*disabled_passes, *(GPU_ONLY if on_cpu else ())])
    if on_cpu and not internals.has_cpp_compiler():
        advice = "install g++, or pass compile=False (--no-compile)"
        raise ConfigError(f"compiling for the CPU needs a C++ compiler: {advice}")
    with stats.phase("trace"), dump.bytecode() if dump else nullcontext():
        graphs = {name: _trace(function, state) for name, function in functions.items()}
        stats.traces += 1

    settings = {**_INDUCTOR, "post_grad_custom_pre_pass": passes}
    programs = {}
    compiled = {}
    with (
        stats.phase("compile"),
        internals.size_one_is_not_special(),
        internals.recording_libraries() as libraries,
    ):
        for name, graph in graphs.items():
            symbols = internals.Symbols()
            num_tokens = symbols.size(TOKEN_COUNT, _TYPICAL_TOKENS)
            fakes = _fake_values(functions[name], state, symbols, num_tokens)
            calls, pieces = split(graph, fakes, symbols, boundary_ops, prefix=name)
            programs[name] = calls
            if dump:
                dump.graph(name, graph, calls)
            for key, piece in pieces.items():
                call = next(call for call in calls if call.target == key)
                with (
                    dump.piece(key, piece.module.graph, call, passes.reports)
                    if dump
                    else nullcontext()
                ):
                    compiled[key] = internals.compile_piece(piece.module, piece.inputs, settings)
                stats.pieces_compiled += 1
            if symbols.is_fixed(num_tokens):
                reason = "the model's code fixes the number of tokens: use compile=False"
                raise UnsupportedModelError(reason)
    return artifacts.save(programs, compiled, libraries, passes.rewrites)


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
    for tensors, lengths, typical in (
        (function.example_inputs, function.input_lengths, _TYPICAL_TOKENS),
        (state.tensors, state.lengths, _TYPICAL_LENGTH),
    ):
        for name, tensor in tensors.items():
            shape: list[int | SymInt] = list(tensor.shape)
            if length := lengths.get(name):
                if length not in sizes:
                    sizes[length] = symbols.size(length, typical)
                shape[0] = sizes[length]
            fakes[name] = symbols.like(tensor, shape)
    return fakes
