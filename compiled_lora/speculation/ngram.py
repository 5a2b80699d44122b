"""Drafts by prompt lookup: what followed the last few tokens before will follow them again."""

import itertools
import sys
from array import array
from collections.abc import Iterable, Sequence

from .proposer import Draft, DraftRequest


class NgramProposer:
    """Proposes what followed the longest earlier match of a sequence's last tokens."""

    max_model_len = sys.maxsize
    has_state = False

    def __init__(self, lengths: Iterable[int]) -> None:
        self._lengths = sorted(lengths, reverse=True)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [Draft(self.look_up(r.token_ids, r.num_drafts), len(r.token_ids)) for r in requests]

    def look_up(self, tokens: "array[int]", count: int) -> list[int]:
        """The next `count` tokens, or none if the last tokens have not occurred before."""
        data = tokens.tobytes()
        width = tokens.itemsize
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
