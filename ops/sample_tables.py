"""The two tables of `ops.sample`: what each sample asks for, and what was drawn for it.

Both are float64, which holds an index as exactly as it holds a random number. A record's fields
are its table's columns.
"""

from typing import Final, Generic, NamedTuple, TypeVar

_T = TypeVar("_T")

IN_PROMPT: Final = 1
"""A token's count holds this bit if the prompt has the token."""
IN_OUTPUT: Final = 2
"""And this, for each time that the answer has it."""


class Settings(NamedTuple, Generic[_T]):
    """How a token is drawn. A row of zeros is padding, for which nothing is read or written."""

    is_wanted: _T
    logits_row: _T
    wants_logprob: _T
    is_processed: _T
    """Whether that is to be of the distribution that is drawn from, and not of the logits."""

    temperature: _T
    """0 takes the first of the best tokens."""
    top_k: _T
    """0 keeps all."""
    top_p: _T
    min_p: _T
    uniform: _T
    """The random number, in [0, 1)."""

    bias_row: _T
    """-1 for none, as in the other rows and slots."""
    bitmask_row: _T

    count_slot: _T
    """The row of the counts by which it is penalised."""
    repetition_penalty: _T
    frequency_penalty: _T
    presence_penalty: _T
    step_row: _T
    num_uncounted: _T
    """The answer's newest tokens, which its counts lack: the step's, up to that at `step_row`."""
    saves_counts: _T
    """Whether its counts keep those. If so, no other sample may have its slot."""


class Drawn(NamedTuple, Generic[_T]):
    """A sample's token and, from `value` on, what gives its log-probability, if it wants that.

    A *value* is a logit as it came or, if the sample `is_processed`, a score. A token's
    log-probability is (value - max_value) / temperature - log_total, or -inf below the floor.
    """

    token_id: _T
    """Always a valid input, but it may mean nothing."""
    best_score: _T
    """Finite where the token is good: -inf if all are ruled out, and else the logits overflowed."""
    value: _T
    rank: _T
    max_value: _T
    temperature: _T
    log_total: _T
    floor: _T
