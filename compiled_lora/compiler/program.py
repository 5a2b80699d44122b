"""A split graph as plain data, and the loop that runs it."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple, TypeAlias, cast

from torch import Tensor

TOKEN_COUNT: Final = "tokens"
"""The name of the value that gives the step's number of rows."""

BoundaryOp: TypeAlias = Callable[..., None]
"""An op at which a graph is split. It writes into its arguments, and returns nothing."""

BoundaryHook: TypeAlias = Callable[[BoundaryOp, Sequence[object]], None]
"""Is given a boundary op and its arguments, in place of the op's being run."""

CompiledPiece: TypeAlias = Callable[..., Sequence[object]]


class Call(NamedTuple):
    """One line of a program."""

    target: str
    """The name of a piece, or of a boundary op."""
    arguments: Sequence[str | float | None]
    """Names of values, and constants."""
    results: Sequence[str]
    last_uses: Sequence[str] = ()
    """Values that no later call reads."""
    token_axes: Mapping[str, int] = {}
    """For a last piece that can run on only some rows: the axis of each value that has rows."""


@dataclass(frozen=True)
class Program:
    """Calls compiled pieces and boundary ops in turn. The last call's one result is its own."""

    calls: Sequence[Call]
    pieces: Mapping[str, CompiledPiece]
    boundary_ops: Mapping[str, BoundaryOp]
    state: Mapping[str, Tensor] = field(default_factory=dict)

    def bound(self, state: Mapping[str, Tensor]) -> "Program":
        """This program with its weights and caches, which stay the same from step to step."""
        return dataclasses.replace(self, state=state)

    def abridged(self) -> "Program":
        """This program without the layers that repeat others: the same kernels, for no result."""
        kept: dict[Hashable, Call] = {}
        substitutes: dict[object, str] = {}
        last = self.calls[-1]
        for before, call in itertools.pairwise([last, *self.calls]):
            constants = tuple("" if isinstance(a, str) else a for a in call.arguments)
            # A boundary op takes its shapes from the piece before it.
            shaped_by = before.target if call.target in self.boundary_ops else None
            kind = (call.target, constants, shaped_by)
            if kind in kept and call is not last:
                substitutes.update(zip(call.results, kept[kind].results, strict=True))
            else:
                arguments = [substitutes.get(a, a) for a in call.arguments]
                kept[None if kind in kept else kind] = Call(call.target, arguments, call.results)
        return dataclasses.replace(self, calls=list(kept.values()))

    @property
    def can_select_rows(self) -> bool:
        return bool(self.calls[-1].token_axes)

    def __call__(
        self,
        inputs: Mapping[str, Tensor],
        num_tokens: int,
        on_boundary: BoundaryHook | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Run it. With `rows`, the last piece runs on only those, and the result has no others."""
        values: dict[str, object] = {**self.state, **inputs, TOKEN_COUNT: num_tokens}
        for call in self.calls:
            if rows is not None and call.token_axes:
                values[TOKEN_COUNT] = len(rows)
                for name, axis in call.token_axes.items():
                    values[name] = cast(Tensor, values[name]).index_select(axis, rows)
            self._run(call, values, on_boundary)
            for name in call.last_uses:
                del values[name]
        (result,) = self.calls[-1].results
        return cast(Tensor, values[result])

    def _run(self, call: Call, values: dict[str, object], on_boundary: BoundaryHook | None) -> None:
        arguments = [values[a] if isinstance(a, str) else a for a in call.arguments]
        if piece := self.pieces.get(call.target):
            values.update(zip(call.results, piece(*arguments), strict=True))
        elif on_boundary:
            on_boundary(self.boundary_ops[call.target], arguments)
        else:
            self.boundary_ops[call.target](*arguments)
