"""From functions of tensors to programs: trace, split, and compile each distinct piece."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..passes import Pipeline
from ..stats import CompileStats
from . import internals
from .program import TOKEN_COUNT, Program
from .split import split
from .trace import TOKENS, trace

_INDUCTOR = {
    # Timing-based choices would change the order of sums, and so the output, between processes.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "triton.autotune_at_compile_time": False,
    "shape_padding": False,
    # A split chosen for a few rows would be wrong for thousands.
    "split_reductions": False,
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
    passes: Pipeline,
    stats: CompileStats,
) -> dict[str, Program]:
    """A program takes any length of its inputs, and of the state that `is_resizable` names."""
    with stats.phase("trace"):
        graphs = {name: trace(s.function, s.inputs, state, s.layers) for name, s in sources.items()}
        stats.traces += 1
    programs = {}
    with stats.phase("compile"), internals.size_one_is_not_special():
        for name, graph in graphs.items():
            symbols = internals.Symbols()
            examples = _examples(sources[name].inputs, state, is_resizable, symbols)
            calls, pieces = split(graph, examples, symbols, prefix=name)
            settings = {**_INDUCTOR, "post_grad_custom_pre_pass": passes}
            compiled = {
                key: internals.inductor_compile(piece.module, piece.inputs, settings)
                for key, piece in pieces.items()
            }
            programs[name] = Program(calls, compiled)
            stats.pieces_compiled += len(compiled)
    stats.fusions = dict(passes.rewrites)
    return programs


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
