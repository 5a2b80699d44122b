"""A split graph as plain data, and the loop that runs it."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias

from torch import Tensor

from ..ops.attention import paged_attention

ATTENTION: Final = "attention"
TOKEN_COUNT: Final = "tokens"
"""The name of the value that gives the step's number of rows."""


class Call(NamedTuple):
    target: str
    """ATTENTION, or the name of a piece."""
    arguments: Sequence[str | float | None]
    """Names of values, and constants."""
    results: Sequence[str]
    last_uses: Sequence[str] = ()
    """Values that no later call reads."""


Attend: TypeAlias = Callable[..., None]


@dataclass(frozen=True)
class Program:
    """Calls compiled pieces and attention in turn. The last call's one result is the program's."""

    calls: Sequence[Call]
    pieces: Mapping[str, Callable[..., Any]]
    state: Mapping[str, Tensor] = field(default_factory=dict)

    def bound(self, state: Mapping[str, Tensor]) -> "Program":
        """With the weights and caches, which stay the same from step to step."""
        return Program(self.calls, self.pieces, state)

    def abridged(self) -> "Program":
        """Without the layers that repeat others. It launches the same kernels, for no result."""
        calls: dict[Hashable, Call] = {}
        stand_ins: dict[Any, str] = {}
        for before, call in itertools.pairwise([self.calls[-1], *self.calls]):
            # Attention takes its shapes from the piece before it.
            constants = tuple("" if isinstance(a, str) else a for a in call.arguments)
            kind = (call.target, constants, before.target if call.target == ATTENTION else None)
            if kind in calls and call is not self.calls[-1]:
                stand_ins.update(zip(call.results, calls[kind].results, strict=True))
            else:
                arguments = [stand_ins.get(a, a) for a in call.arguments]
                calls[None if kind in calls else kind] = Call(call.target, arguments, call.results)
        return Program(list(calls.values()), self.pieces, self.state)

    def __call__(self, attend: Attend = paged_attention, **inputs: Tensor) -> Tensor:
        """The first input has a row for each token."""
        values: dict[str, Any] = {**self.state, **inputs}
        values[TOKEN_COUNT] = next(iter(inputs.values())).shape[0]
        for target, arguments, results, last_uses in self.calls:
            function = attend if target == ATTENTION else self.pieces[target]
            outputs = function(*[values[a] if isinstance(a, str) else a for a in arguments])
            values.update(zip(results, outputs or (), strict=True))
            del outputs
            for name in last_uses:
                del values[name]
        result: Tensor = values[self.calls[-1].results[0]]
        return result
