"""What every method of drafting offers."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class DraftRequest(NamedTuple):
    """What a proposer is told of one sequence."""

    token_ids: "array[int]"
    pages: Sequence[int]
    """They have room for the drafts too."""
    num_computed_tokens: int
    """Positions that the proposer's own KV cache holds."""
    num_drafts: int
    """Most tokens to draft."""
    kept_slot: int = 0
    """For a proposer with recurrent state: holds that after `num_computed_tokens`."""
    scratch_slot: int = 0
    """Holds its state after each draft in turn."""


class Draft(NamedTuple):
    """A proposer's guess at one sequence's next tokens."""

    token_ids: Sequence[int]
    num_computed_tokens: int
    """Positions that the proposer need not run again, if every draft is right."""


class Proposer(Protocol):
    """Guesses the next tokens. A wrong guess costs time, and changes no answer."""

    max_model_len: int
    """Most tokens in a sequence and its drafts."""
    has_state: bool
    """Whether it has recurrent layers, and so needs state slots."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]: ...
