"""Captures CUDA graphs: of a whole function, or piecewise around its boundary ops."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from .internals import borrow
from .program import BoundaryHook, BoundaryOp

if TYPE_CHECKING:
    from torch.cuda import _POOL_HANDLE


class _BoundaryCall(NamedTuple):
    """What runs between two graphs."""

    op: BoundaryOp
    arguments: Sequence[object]
    """A string names an input that is given at replay, whose length may differ each time."""


class Captured(NamedTuple):
    """Graphs to replay in order, with a boundary op between each two."""

    graphs: Sequence[torch.cuda.CUDAGraph]
    boundary_calls: Sequence[_BoundaryCall]
    outputs: Sequence[Tensor]

    def replay(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Run it again. The outputs are valid until any graph of the same recorder is replayed."""
        self.graphs[0].replay()
        for call, graph in zip(self.boundary_calls, self.graphs[1:], strict=True):
            call.op(*[inputs[a] if isinstance(a, str) else a for a in call.arguments])
            graph.replay()
        return self.outputs


class GraphRecorder:
    """Captures graphs that share one memory pool. Capture the largest first, to keep it small."""

    def __init__(self, device: torch.device, pool: tuple[int, int]) -> None:
        self._pool = cast("_POOL_HANDLE", pool)
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        """Capture inside this, and warm up here too: cuBLAS keeps a workspace for each stream."""
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream), torch.autocast("cuda", enabled=False):
            torch.cuda.current_blas_handle()  # each thread has its own, which no capture may create
            yield
        torch.cuda.synchronize(self._stream.device)

    def capture(
        self, function: Callable[[BoundaryHook], Sequence[Tensor]], inputs: Mapping[str, Tensor]
    ) -> Captured:
        """Capture `function`, with a break wherever it calls the hook that it is handed."""
        graphs: list[torch.cuda.CUDAGraph] = []
        boundary_calls: list[_BoundaryCall] = []
        input_names = {id(tensor): name for name, tensor in inputs.items()}

        def begin_graph() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            # Other threads may be page-locking an adapter's memory.
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def for_replay(argument: object) -> object:
            if not isinstance(argument, Tensor):
                return argument
            return input_names.get(id(argument)) or borrow(argument)

        def on_boundary(op: BoundaryOp, arguments: Sequence[object]) -> None:
            graphs[-1].capture_end()
            boundary_calls.append(_BoundaryCall(op, [for_replay(a) for a in arguments]))
            begin_graph()

        begin_graph()
        try:
            outputs = function(on_boundary)
        finally:
            graphs[-1].capture_end()
        return Captured(graphs, boundary_calls, [borrow(output) for output in outputs])
