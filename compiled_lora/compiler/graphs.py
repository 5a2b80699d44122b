"""CUDA graphs: of a whole function, or piecewise around its attention calls."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops.attention import paged_attention
from .internals import borrow
from .program import Attend


class Captured:
    """Graphs to replay in order, with an attention call between each two."""

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.attention: list[list[Any]] = []
        """Each call's arguments. A string names an input that is given at replay."""
        self.outputs: list[Tensor] = []

    def replay(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs are valid until any graph of the same recorder is replayed."""
        self.graphs[0].replay()
        for arguments, graph in zip(self.attention, self.graphs[1:], strict=True):
            paged_attention(*[inputs[a] if isinstance(a, str) else a for a in arguments])
            graph.replay()
        return self.outputs


class Recorder:
    """Captures graphs that share one memory pool. Capture the largest first, to keep it small."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        """Capture inside this, and warm up here too: cuBLAS keeps a workspace for each stream."""
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._stream.device)

    def capture(
        self, function: Callable[[Attend], list[Tensor]], inputs: Mapping[str, Tensor]
    ) -> Captured:
        """Capture `function`, with a break wherever it calls the attention that it is handed."""
        captured = Captured()
        names = {id(tensor): name for name, tensor in inputs.items()}

        def begin() -> None:
            captured.graphs.append(torch.cuda.CUDAGraph())
            # Other threads may be pinning an adapter's memory.
            captured.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def attend(*arguments: Any) -> None:
            captured.graphs[-1].capture_end()
            captured.attention.append(
                [names.get(id(a)) or (borrow(a) if isinstance(a, Tensor) else a) for a in arguments]
            )
            begin()

        begin()
        try:
            outputs = function(attend)
        finally:
            captured.graphs[-1].capture_end()
        captured.outputs = [borrow(output) for output in outputs]
        return captured
