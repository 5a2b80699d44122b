"""How many tokens to draft for each sequence: as many as make the step yield most for its time.

Time is estimated and never measured, so that the same requests always make the same batches.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import TypeAlias

from .sequence import Sequence

StepSeconds: TypeAlias = Callable[[int, int, int], float]
"""A step's time, from its sequences, its drafts in all, and the most that one sequence has."""

_PRIOR_ACCEPTANCE, _PRIOR_WEIGHT = 0.8, 2.0
_FADE = 0.99
"""Evidence fades with each step, so drafting that has stopped is tried again now and then."""
_MOST_RECORDS = 4096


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
        factor, self.step = _FADE ** (step - self.step), step
        self.asked, self.offered = self.asked * factor, self.offered * factor
        self.checked, self.accepted = self.checked * factor, self.accepted * factor

    @property
    def offer_rate(self) -> float:
        return (self.offered + _PRIOR_WEIGHT) / (self.asked + _PRIOR_WEIGHT)

    @property
    def acceptance(self) -> float:
        return (self.accepted + _PRIOR_ACCEPTANCE * _PRIOR_WEIGHT) / (self.checked + _PRIOR_WEIGHT)


class DraftPolicy:
    def __init__(self, most: int, seconds: StepSeconds | None) -> None:
        """Without `seconds`, drafts are free, and only the room for them limits them."""
        self._most, self._seconds = most, seconds or (lambda *_: 1.0)
        self._records: OrderedDict[Hashable, _Record] = OrderedDict()
        self._step = 0

    def count_step(self) -> None:
        self._step += 1

    def lengths(self, sequences: Items[Sequence], room: int) -> list[int]:
        """For each sequence. They sum to no more than `room`."""
        sizes = Counter(sequence.kind for sequence in sequences)
        records = {kind: self._record(kind) for kind in sizes}
        # The nth draft counts only if all before it are right.
        options = [
            (record.acceptance**nth, nth, kind)
            for kind, record in records.items()
            for nth in range(1, self._most + 1)
        ]
        options.sort(key=lambda option: -option[0])
        tokens, drafts, depth, taken = float(len(sequences)), 0.0, 0, 0
        best = tokens / self._seconds(len(sequences), 0, 0)
        for count, (chance, nth, kind) in enumerate(options, 1):
            if (room := room - sizes[kind]) < 0:
                break
            offered = sizes[kind] * records[kind].offer_rate
            tokens, drafts, depth = tokens + offered * chance, drafts + offered, max(depth, nth)
            if (rate := tokens / self._seconds(len(sequences), round(drafts), depth)) >= best:
                best, taken = rate, count
        chosen = {kind: nth for _, nth, kind in options[:taken]}
        return [chosen.get(sequence.kind, 0) for sequence in sequences]

    def note_offer(self, sequence: Sequence) -> None:
        record = self._record(sequence.kind)
        record.asked += 1
        record.offered += bool(sequence.drafts)

    def note_verdict(self, sequence: Sequence, accepted: int) -> None:
        record = self._record(sequence.kind)
        record.checked += min(accepted + 1, len(sequence.drafts))
        record.accepted += accepted

    def _record(self, kind: Hashable) -> _Record:
        record = self._records.setdefault(kind, _Record(self._step))
        self._records.move_to_end(kind)
        if len(self._records) > _MOST_RECORDS:
            self._records.popitem(last=False)
        record.fade(self._step)
        return record
