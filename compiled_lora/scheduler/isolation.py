"""Finds the sequence that made a step fail, by running that step's sequences one at a time."""

from collections.abc import Iterable

from .sequence import Sequence

_FIRST_TRIAL_TOKENS = 2
"""Enough to pass the token that was in flight, and to include a decode."""


class Isolation:
    """Says which sequence must run alone, and for how long. One that fails alone is the culprit.

    The youngest is tried first, since most faults show in a request's first step. If all pass and
    then fail together again, as for lack of memory, their trials double in length. So they do end.

    Once the culprit is found, the other suspects gain their tokens together before anything new
    starts, so that a stream of bad requests cannot starve them.
    """

    def __init__(self) -> None:
        self._suspects: list[tuple[Sequence, int]] = []
        """Each with the length at which it has passed. The last is on trial."""
        self._tried: set[Sequence] = set()
        """The suspects of the last failure, unless its culprit was found."""
        self._trial_tokens = _FIRST_TRIAL_TOKENS

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    @property
    def on_trial(self) -> Sequence | None:
        return self._suspects[-1][0] if self._suspects and self._tried else None

    def begin(self, sequences: Iterable[Sequence]) -> None:
        """Suspect these sequences, which are given oldest first."""
        suspects = list(sequences)
        is_repeat = not self._tried.isdisjoint(suspects)
        self._trial_tokens = 2 * self._trial_tokens if is_repeat else _FIRST_TRIAL_TOKENS
        self._tried = set(suspects)
        self._suspects = [(each, each.num_known_tokens + self._trial_tokens) for each in suspects]

    def advance(self) -> None:
        """Move on from the suspects that have passed or ended."""
        while self._suspects:
            sequence, length = self._suspects[-1]
            if sequence.finish is None and sequence.num_known_tokens < length:
                return
            self._suspects.pop()

    def end(self) -> None:
        """End the trials, since the culprit has been found."""
        self._tried.clear()
