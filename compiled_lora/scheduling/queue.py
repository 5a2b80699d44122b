"""The sequences that wait, and the order in which they get their adapters."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import AdapterError
from ..step import Mix
from .residency import Residency
from .sequence import Sequence


@dataclass
class _Ticket:
    number: int
    holds_adapters: bool = False
    last_to_pass: int = 0
    """The newest ticket when this one first found no room: later ones may not overtake it."""


class Queue:
    """First come, first served, but for two things that keep the batch full.

    A sequence whose adapters are on their way lets others by. One whose adapters find no room is
    overtaken only by those that need no more room and were already waiting, so it cannot starve.
    """

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._tickets: OrderedDict[Sequence, _Ticket] = OrderedDict()
        self._issued = 0
        self.waits = 0
        self.failed: list[tuple[Sequence, AdapterError]] = []
        """Sequences whose weights could not be fetched. They stay queued until they are removed."""

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        self._issued += 1
        self._tickets[sequence] = _Ticket(0 if first else self._issued)
        self._tickets.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence) -> None:
        if self._tickets.pop(sequence).holds_adapters:
            self._residency.release(sequence.mix)

    def start(self, sequence: Sequence) -> None:
        """Hand over a sequence that `ready` gave, with its hold on its adapters."""
        del self._tickets[sequence]

    def ready(self, places: int, *, is_idle: bool) -> Iterator[Sequence]:
        """Up to `places` sequences that hold their adapters. Only idle steps wait for uploads."""
        return filter(None, itertools.islice(self._holders(is_idle), places))

    def _may_pass(self, mix: Mix, ticket: _Ticket, last_to_pass: int) -> bool:
        return ticket.number <= last_to_pass and self._residency.is_held(mix)

    def _holders(self, is_idle: bool) -> Iterator[Sequence | None]:
        """None for one that is not ready yet, which keeps a place too."""
        last_to_pass = 0
        for sequence, ticket in list(self._tickets.items()):
            mix = sequence.mix
            if not ticket.holds_adapters:
                if mix and last_to_pass and not self._may_pass(mix, ticket, last_to_pass):
                    continue
                if not self._residency.acquire(mix):
                    self.waits += not ticket.last_to_pass
                    last_to_pass = ticket.last_to_pass = ticket.last_to_pass or self._issued
                    continue
                ticket.holds_adapters = True
            try:
                is_ready = self._residency.is_ready(mix, may_wait=is_idle)
            except AdapterError as error:
                self.failed.append((sequence, error))
            else:
                yield sequence if is_ready else None
