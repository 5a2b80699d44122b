"""From functions of tensors to programs: trace, split, and compile each distinct piece."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..passes import GPU_ONLY, Pipeline
from ..stats import CompileStats
from . import artifacts, internals
from .cache import Files
from .dump import Dump
from .program import TOKEN_COUNT
from .split import split
from .trace import TOKENS, trace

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


class Source(NamedTuple):
    function: Callable[..., Tensor]
    inputs: Mapping[str, Tensor]
    """Example arguments for a step of `trace.TOKENS` rows. The first has a row for each."""
    layers: Sequence[nn.Module] = ()


def build(
    sources: Mapping[str, Source],
    state: Mapping[str, Tensor],
    is_resizable: Callable[[str], bool],
    disabled_passes: Collection[str],
    stats: CompileStats,
    dump: Dump | None = None,
) -> Files:
    """A program takes any length of its inputs, and of the state that `is_resizable` names."""
    on_cpu = all(tensor.is_cpu for tensor in state.values())
    passes = Pipeline([*disabled_passes, *(GPU_ONLY if on_cpu else ())])
    if on_cpu and not internals.has_cpp_compiler():
        raise ValueError(
            "compiling for the CPU needs a C++ compiler: install g++, "
            "or pass compile=False (--no-compile)"
        )
    with stats.phase("trace"), dump.bytecode() if dump else nullcontext():
        graphs = {name: trace(s.function, s.inputs, state, s.layers) for name, s in sources.items()}
        stats.traces += 1

    settings = {**_INDUCTOR, "post_grad_custom_pre_pass": passes}
    plans, compiled = {}, {}
    with (
        stats.phase("compile"),
        internals.size_one_is_not_special(),
        internals.recording_libraries() as libraries,
    ):
        for name, graph in graphs.items():
            symbols = internals.Symbols()
            examples = _examples(sources[name].inputs, state, is_resizable, symbols)
            plans[name], pieces = split(graph, examples, symbols, prefix=name)
            if dump:
                dump.graph(name, graph, plans[name])
            for key, (module, inputs, _) in pieces.items():
                call = next(call for call in plans[name] if call.target == key)
                with dump.piece(key, module.graph, call, passes.reports) if dump else nullcontext():
                    compiled[key] = internals.compile_piece(module, inputs, settings)
                stats.pieces_compiled += 1
            if symbols.is_fixed(examples[TOKEN_COUNT]):
                raise ValueError("the model's code fixes the number of tokens: use compile=False")
    return artifacts.save(plans, compiled, libraries, passes.rewrites)


def _examples(
    inputs: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    is_resizable: Callable[[str], bool],
    symbols: internals.Symbols,
) -> dict[str, Any]:
    examples = {TOKEN_COUNT: symbols.size(TOKEN_COUNT, _TYPICAL_TOKENS)}
    lengths: dict[str, Any] = {}
    for name, tensor in (*inputs.items(), *state.items()):
        shape: list[Any] = list(tensor.shape)
        if name in inputs and shape[0] == TOKENS:
            shape[0] = examples[TOKEN_COUNT]
        elif name in inputs or is_resizable(name):
            # The same attribute of different layers has one length, or they could share no piece.
            kind = name.rpartition(".")[2]
            if kind not in lengths:
                typical = _TYPICAL_TOKENS if name in inputs else _TYPICAL_LENGTH
                lengths[kind] = symbols.size(kind, typical)
            shape[0] = lengths[kind]
        examples[name] = symbols.like(tensor, shape)
    return examples
