"""How many tokens to draft for each sequence: as many as make the step yield most for its time.

Time is estimated and never measured, so that the same requests always make the same batches.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..scheduler.sequence import Sequence

StepSeconds: TypeAlias = Callable[[int, int, int], float]
"""A step's time, from its sequences, its drafts in all, and the most that one sequence has."""

_PRIOR_ACCEPTANCE = 0.8
_PRIOR_WEIGHT = 2.0
_FADE = 0.99
"""Evidence fades with each step, so drafting that has stopped is tried again now and then."""
_MAX_RECORDS = 4096


@dataclass
class _Record:
    """What came of drafting for one kind of sequence, faded up to `step`."""

    step: int
    asked: float = 0.0
    offered: float = 0.0
    """A lookup may find nothing."""
    checked: float = 0.0
    """Drafts up to the first wrong one."""
    accepted: float = 0.0

    def fade(self, step: int) -> None:
        factor = _FADE ** (step - self.step)
        self.step = step
        self.asked *= factor
        self.offered *= factor
        self.checked *= factor
        self.accepted *= factor

    @property
    def offer_rate(self) -> float:
        return (self.offered + _PRIOR_WEIGHT) / (self.asked + _PRIOR_WEIGHT)

    @property
    def acceptance_rate(self) -> float:
        return (self.accepted + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT) / (self.checked + _PRIOR_WEIGHT)


class _Option(NamedTuple):
    """One more draft for every sequence of a kind."""

    kind: Hashable
    length: int
    chance: float
    """The chance that it is accepted, for which all drafts before it must be."""


class DraftPolicy:
    """Chooses draft lengths from how often each kind of sequence has accepted its drafts."""

    def __init__(self, max_length: int, step_seconds: StepSeconds | None) -> None:
        """Without `step_seconds`, drafts are free, and only the room for them limits them."""
        self._max_length = max_length
        self._step_seconds = step_seconds or (lambda *_: 1.0)
        self._records: OrderedDict[Hashable, _Record] = OrderedDict()
        self._step = 0

    def count_step(self) -> None:
        self._step += 1

    def draft_lengths(self, sequences: list[Sequence], room: int) -> list[int]:
        """How far to draft for each sequence. The lengths sum to no more than `room`."""
        kinds = [_kind_of(sequence) for sequence in sequences]
        counts = Counter(kinds)
        records = {kind: self._record(kind) for kind in counts}
        options = [
            _Option(kind, length, record.acceptance_rate**length)
            for kind, record in records.items()
            for length in range(1, self._max_length + 1)
        ]
        options.sort(key=lambda option: -option.chance)

        # Add options, the likeliest first, and keep the prefix that gives most tokens a second.
        num_tokens = float(len(sequences))
        num_drafts = 0.0
        longest = 0
        best_rate = num_tokens / self._step_seconds(len(sequences), 0, 0)
        num_taken = 0
        for num_tried, option in enumerate(options, 1):
            room -= counts[option.kind]
            if room < 0:
                break
            num_offered = counts[option.kind] * records[option.kind].offer_rate
            num_tokens += num_offered * option.chance
            num_drafts += num_offered
            longest = max(longest, option.length)
            rate = num_tokens / self._step_seconds(len(sequences), round(num_drafts), longest)
            if rate >= best_rate:
                best_rate = rate
                num_taken = num_tried
        lengths = {option.kind: option.length for option in options[:num_taken]}
        return [lengths.get(kind, 0) for kind in kinds]

    def record_offer(self, sequence: Sequence) -> None:
        record = self._record(_kind_of(sequence))
        record.asked += 1
        record.offered += bool(sequence.draft_token_ids)

    def record_verdict(self, sequence: Sequence, num_accepted: int) -> None:
        record = self._record(_kind_of(sequence))
        record.checked += min(num_accepted + 1, len(sequence.draft_token_ids))
        record.accepted += num_accepted

    def _record(self, kind: Hashable) -> _Record:
        record = self._records.setdefault(kind, _Record(self._step))
        self._records.move_to_end(kind)
        if len(self._records) > _MAX_RECORDS:
            self._records.popitem(last=False)
        record.fade(self._step)
        return record


def _kind_of(sequence: Sequence) -> Hashable:
    """Equal for sequences that are expected to accept drafts equally often."""
    return (sequence.params.is_greedy, *[part.adapter.content_hash for part in sequence.mix])
