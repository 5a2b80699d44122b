"""The sequences that wait, and the order in which they get their turns and their adapters."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..adapters.adapter import Mix
from ..adapters.store.pool_allocator import PoolAllocator
from .finish import Finish, failure
from .priority import PriorityQueue
from .sequence import Sequence

_MAX_ACTIVE_LANES = 32
"""More would be no fairer for long, and would load an adapter for almost every sequence."""
_BATCHES_PER_ROUND = 2
"""What the active lanes admit between them, while others stand by, before each has given way."""


@dataclass(eq=False)
class _Request:
    """The waiting sequences of one request."""

    sequences: OrderedDict[Sequence, None]
    num_admitted: int = 0


@dataclass(eq=False)
class _Lane:
    """The waiting requests of one mix, by priority and then by age."""

    mix: Mix
    requests: PriorityQueue[_Request] = field(default_factory=PriorityQueue)
    num_admitted: int = 0
    """Sequences, since it last became active."""
    num_turns_owed: int = 0
    """It passes one turn for each sequence that has started out of turn, as a fork."""
    has_found_no_room: bool = False
    longest_answer: int = 0
    """The most tokens that one of its sequences has been allowed to generate."""

    @property
    def priority(self) -> int:
        return self.requests.first_priority


class _Ticket(NamedTuple):
    """Where a sequence waits."""

    lane: _Lane
    request: _Request


class WaitingQueue:
    """Orders the waiting sequences, at a cost that does not depend on how many there are.

    Preempted sequences go first. The others wait in a lane for each mix, first come, first served.
    An *active* lane holds its adapters' places in the pool, and active lanes take turns, a sequence
    each. The rest *stand by* in order, for room or for one of the active lanes to give way, which
    each does once it has had its share of a round. So none can starve, and an adapter that is
    loaded serves many sequences before it is evicted.

    A lane keeps its adapters' places for as long as its longest answer runs. So of the lanes that
    come between the same two steps and must stand by, those with the longest answers go first:
    started last, they would run on in steps that are nearly empty.

    All of that holds among equals. A lane has the priority of its most urgent request, and no
    turn while a more urgent one is ready. It gives way at once to such a lane, and never to a
    less urgent one.
    """

    def __init__(
        self, pool: PoolAllocator, max_num_seqs: int, on_failure: Callable[[Sequence, Finish], None]
    ) -> None:
        """`on_failure` must `remove` the sequence, whose adapters could not be fetched."""
        self.preempted: OrderedDict[Sequence, None] = OrderedDict()
        """Oldest first. Each still holds its adapters."""
        self.num_waits_for_room = 0
        self._pool = pool
        self._max_num_seqs = max_num_seqs
        self._on_failure = on_failure
        self._tickets: dict[Sequence, _Ticket] = {}
        self._lanes: dict[Mix, _Lane] = {}
        self._active: OrderedDict[Mix, _Lane] = OrderedDict()
        """The first has the next turn."""
        self._standing_by: PriorityQueue[_Lane] = PriorityQueue()
        self._newcomers: dict[Mix, _Lane] = {}
        """The last of those that stand by: they have come since the last step."""

    def __len__(self) -> int:
        return len(self._tickets) + len(self.preempted)

    def add(self, sequences: Collection[Sequence]) -> None:
        """Queue the sequences of one request."""
        first = next(iter(sequences))
        mix = first.mix
        if (lane := self._lanes.get(mix)) is None:
            lane = self._lanes[mix] = self._newcomers[mix] = _Lane(mix)
        if mix not in self._active and (not lane.requests or first.priority < lane.priority):
            self._standing_by.put(lane, first.priority)
            if not mix:  # the base model needs no room
                self._try_to_activate(lane)
        lane.longest_answer = max(lane.longest_answer, first.max_length - first.num_prompt_tokens)
        request = _Request(OrderedDict.fromkeys(sequences))
        for sequence in sequences:
            sequence.unstarted_answers = request.sequences
        lane.requests.put(request, first.priority)
        self._tickets.update(dict.fromkeys(sequences, _Ticket(lane, request)))

    def add_preempted(self, sequence: Sequence) -> None:
        """Put a sequence at the very front, with its hold on its adapters."""
        self.preempted[sequence] = None
        self.preempted.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that will not run."""
        if sequence in self.preempted:
            del self.preempted[sequence]
            self._pool.release(sequence.mix)
        else:
            self._leave_lane(sequence)

    def pop(self, sequence: Sequence, *, is_fork: bool = False) -> None:
        """Hand over a sequence that is ready, or that forks, with a hold on its adapters."""
        if sequence in self.preempted:
            del self.preempted[sequence]
            return
        lane, request = self._tickets[sequence]
        self._pool.acquire(lane.mix)  # its lane or its parent holds them, so there is room
        if is_fork:
            lane.num_turns_owed += 1
        else:
            self._active.move_to_end(lane.mix)
        lane.num_admitted += 1
        request.num_admitted += 1
        if request.num_admitted % self._max_num_seqs == 0:  # a huge `n` lets later requests by
            lane.requests.put(request, sequence.priority)
        self._leave_lane(sequence)

    def activate_lanes(self) -> None:
        """Start to load the adapters of the lanes that are next, until one finds no room."""
        while self._standing_by and len(self._active) < _MAX_ACTIVE_LANES:
            if not self._try_to_activate(next(iter(self._standing_by))):
                break
        for lane in sorted(self._newcomers.values(), key=lambda lane: -lane.longest_answer):
            self._standing_by.put(lane, lane.priority)
        self._newcomers.clear()

    def ready(self, *, is_idle: bool) -> Iterator[Sequence]:
        """In turn, the sequences whose adapters are in place. `pop` each before taking the next.

        Those whose adapters are on their way let others by. Only idle steps wait for uploads.
        """
        yield from self.ready_among(list(self.preempted), is_idle=is_idle)
        loading: set[_Lane] = set()
        while lanes := [lane for lane in self._active.values() if lane not in loading]:
            most_urgent = min(lane.priority for lane in lanes)
            for lane in lanes:
                if self._must_give_way(lane):
                    self._standing_by.put(self._active.pop(lane.mix), lane.priority)
                    self._pool.release(lane.mix)
                elif lane.priority > most_urgent:
                    continue
                elif lane.num_turns_owed:
                    lane.num_turns_owed -= 1
                    self._active.move_to_end(lane.mix)
                elif self._is_ready(lane.mix, _sequences_of(lane), is_idle):
                    yield next(_sequences_of(lane))
                else:
                    loading.add(lane)
                self.activate_lanes()

    def ready_among(self, preempted: Iterable[Sequence], *, is_idle: bool) -> Iterator[Sequence]:
        """Like `ready`, for these preempted sequences alone."""
        return (each for each in preempted if self._is_ready(each.mix, [each], is_idle))

    def _try_to_activate(self, lane: _Lane) -> bool:
        if not self._pool.acquire(lane.mix):
            self.num_waits_for_room += not lane.has_found_no_room
            lane.has_found_no_room = True
            return False
        self._standing_by.discard(lane)
        self._active[lane.mix] = lane
        self._newcomers.pop(lane.mix, None)
        lane.num_admitted = lane.num_turns_owed = 0
        lane.has_found_no_room = False
        return True

    def _must_give_way(self, lane: _Lane) -> bool:
        if not (lane.mix and self._standing_by):
            return False
        if lane.priority != self._standing_by.first_priority:
            return lane.priority > self._standing_by.first_priority
        return lane.num_admitted * len(self._active) >= _BATCHES_PER_ROUND * self._max_num_seqs

    def _is_ready(self, mix: Mix, sequences: Iterable[Sequence], is_idle: bool) -> bool:
        """Whether a held mix is in place. If it could not be fetched, these sequences fail."""
        try:
            return self._pool.is_ready(mix, may_wait_for_upload=is_idle)
        except Exception as error:
            finish = failure("fetching the adapter", error)
            for sequence in list(sequences):
                self._on_failure(sequence, finish)
            return False

    def _leave_lane(self, sequence: Sequence) -> None:
        lane, request = self._tickets.pop(sequence)
        del request.sequences[sequence]
        if request.sequences:
            return
        priority = lane.priority
        lane.requests.discard(request)
        if lane.requests:
            if lane in self._standing_by and lane.priority != priority:
                self._standing_by.put(lane, lane.priority)
            return
        del self._lanes[lane.mix]
        if self._active.pop(lane.mix, None):
            self._pool.release(lane.mix)
        else:
            self._standing_by.discard(lane)
            self._newcomers.pop(lane.mix, None)


def _sequences_of(lane: _Lane) -> Iterator[Sequence]:
    for request in lane.requests:
        yield from request.sequences
