"""Drafts by prompt lookup: what followed the last few tokens before will follow them again."""

import itertools
import sys
from array import array
from collections.abc import Iterable, Sequence

from ..step import Context, Draft


class NgramProposer:
    """A `step.Proposer`."""

    longest = sys.maxsize

    def __init__(self, lengths: Iterable[int]) -> None:
        self._lengths = sorted(lengths, reverse=True)

    def propose(self, contexts: Sequence[Context]) -> list[Draft]:
        return [Draft(self._continue(c.tokens, c.wanted), len(c.tokens)) for c in contexts]

    def _continue(self, tokens: "array[int]", count: int) -> list[int]:
        data, width = tokens.tobytes(), tokens.itemsize
        for length in (n for n in self._lengths if n < len(tokens)):
            ending = data[-length * width :]
            found = data.rfind(ending, 0, len(data) - width)
            while found > 0 and found % width:  # it straddles tokens
                found = data.rfind(ending, 0, found + len(ending) - 1)
            if found >= 0:
                # A continuation that reaches the end is a loop, so it goes round again.
                start = found // width + length
                return list(itertools.islice(itertools.cycle(tokens[start : start + count]), count))
        return []
