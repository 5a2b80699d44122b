"""Compiles one piece with Inductor and our passes, in this process or in a worker."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from ..passes import Pipeline
from . import internals
from .split import FakeValue, Piece, infer_shapes

logger = logging.getLogger(__name__)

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


class Compiled(NamedTuple):
    """One piece's code, and what came of compiling it."""

    data: bytes
    libraries: Mapping[str, bytes]
    """The CPU's kernels."""
    rewrites: Mapping[str, int]
    fixes_tokens: bool
    """Whether the code holds for only one number of tokens."""
    library_products: Sequence[str]


class _Message(NamedTuple):
    """A piece, as a worker is sent it."""

    module: torch.fx.GraphModule
    inputs: Sequence[FakeValue]
    num_tokens: torch.SymInt


def compile_piece(piece: Piece, num_tokens: torch.SymInt, passes: Pipeline) -> Compiled:
    """`passes` must be this piece's own."""
    settings = {**_INDUCTOR, "post_grad_custom_pre_pass": passes}
    with internals.size_one_is_not_special(), internals.recording_libraries() as libraries:
        data = internals.compile_piece(piece.module, piece.inputs, settings)
    fixes_tokens = internals.Symbols.is_fixed(num_tokens)
    return Compiled(data, libraries, passes.rewrites, fixes_tokens, passes.library_products)


def compile_example(device: torch.device) -> None:
    """Compile a trifle. A process's first compile takes seconds longer than any other."""
    symbols = internals.Symbols()
    num_tokens = symbols.size("tokens", 16)
    rows = symbols.like(torch.empty(1, 8, device=device), (num_tokens, 8))
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.neg, (graph.placeholder("rows"),)),))
    compile_piece(infer_shapes(graph, [rows], symbols), num_tokens, Pipeline())


def as_job(
    piece: Piece, num_tokens: torch.SymInt, disabled_passes: Collection[str]
) -> Callable[[], Compiled] | None:
    """`compile_piece` for another process to call, unless the piece cannot be sent there."""
    try:
        message = internals.pickle_with_fakes(_Message(piece.module, piece.inputs, num_tokens))
    except Exception as error:  # what a model's code puts in a graph may raise anything
        logger.info("a piece cannot be sent to a compile worker: %r", error)
        return None
    return functools.partial(_run_job, message, disabled_passes, internals.Settings.current())


def _run_job(
    message: bytes, disabled_passes: Collection[str], settings: internals.Settings
) -> Compiled:
    settings.apply()
    symbols = internals.Symbols()
    with internals.size_one_is_not_special():
        module, inputs, num_tokens = cast(_Message, symbols.unpickle(message))
        piece = infer_shapes(module.graph, inputs, symbols)
    return compile_piece(piece, num_tokens, Pipeline(disabled_passes))
