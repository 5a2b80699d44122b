"""The sequences that wait, and the order in which they get their adapters."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from ..adapters.store.pool_allocator import PoolAllocator
from ..errors import AdapterError
from .sequence import Sequence


@dataclass
class _Ticket:
    """A sequence's place in the queue."""

    number: int
    holds_adapters: bool = False
    last_to_overtake: int = 0
    """The newest ticket when this one first found no room: later ones may not overtake it."""


class WaitingQueue:
    """Orders the waiting sequences: first come, first served, but with two exceptions.

    A sequence whose adapters are on their way lets others by. One whose adapters find no room is
    overtaken only by those that need no more room and were already waiting, so it cannot starve.
    """

    def __init__(self, pool: PoolAllocator) -> None:
        self._pool = pool
        self._tickets: OrderedDict[Sequence, _Ticket] = OrderedDict()
        self._num_issued = 0
        self.num_waits_for_room = 0
        self.failed: dict[Sequence, AdapterError] = {}
        """Sequences whose weights could not be fetched. They stay queued until they are removed."""

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        self._num_issued += 1
        self._tickets[sequence] = _Ticket(0 if at_front else self._num_issued)
        self._tickets.move_to_end(sequence, last=not at_front)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that will not run, and its hold on its adapters."""
        self.failed.pop(sequence, None)
        if self._tickets.pop(sequence).holds_adapters:
            self._pool.release(sequence.mix)

    def pop(self, sequence: Sequence) -> None:
        """Hand over a sequence that `ready` gave, with its hold on its adapters."""
        del self._tickets[sequence]

    def ready(self, limit: int, *, is_idle: bool) -> Iterator[Sequence]:
        """Up to `limit` sequences whose adapters are in place. Only idle steps wait for uploads."""
        return filter(None, itertools.islice(self._holding_adapters(is_idle), limit))

    def _holding_adapters(self, is_idle: bool) -> Iterator[Sequence | None]:
        """Yields None for one that is not ready yet, which counts towards the limit too."""
        last_to_overtake = 0
        for sequence, ticket in list(self._tickets.items()):
            mix = sequence.mix
            if not ticket.holds_adapters:
                if mix and last_to_overtake:
                    may_overtake = ticket.number <= last_to_overtake and self._pool.is_held(mix)
                    if not may_overtake:
                        continue
                if not self._pool.acquire(mix):
                    if not ticket.last_to_overtake:
                        ticket.last_to_overtake = self._num_issued
                        self.num_waits_for_room += 1
                    last_to_overtake = ticket.last_to_overtake
                    continue
                ticket.holds_adapters = True
            try:
                is_ready = self._pool.is_ready(mix, may_wait_for_upload=is_idle)
            except AdapterError as error:
                self.failed[sequence] = error
            else:
                yield sequence if is_ready else None
