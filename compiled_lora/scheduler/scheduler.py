"""Continuous batching. Prefill and decode are one rule: run the tokens not yet computed."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator

from ..adapters.store.pool_allocator import PoolAllocator
from ..kv_cache.manager import KVCacheManager
from .batch import Batch, Forks, ScheduledTokens
from .drafter import Drafter
from .features import FeatureCache
from .finish import Finish
from .isolation import Isolation
from .limits import MAX_PADDING, Limits
from .plan import Bitmasks, StepPlan, StepResult
from .queue import WaitingQueue
from .results import Results
from .sequence import Sequence

_LARGE_BATCH = 128
"""From here on a place that stands idle for a step costs less than padding does."""
_MAX_DEFERRALS = 6
_MAX_IDLE_FRACTION = 1 / 4
"""Of the places: how many may stand idle until a request's answers can all start together."""


class Scheduler:
    """Chooses each step's tokens, within the limits, the KV cache and the adapter pool.

    It runs one step ahead of the results. Pages and pool space are reused at once when a sequence
    ends, which is safe because the device runs steps in order.
    """

    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        pool: PoolAllocator,
        drafter: Drafter | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.features = FeatureCache(limits)
        self.waiting = WaitingQueue(pool, limits.max_num_seqs, self.fail)
        self.running: list[Sequence] = []
        """Oldest first. A fork counts as just younger than its parent."""
        self.num_preemptions = 0
        self._limits = limits
        self._pool = pool
        self._drafter = drafter
        self._in_flight: deque[Batch] = deque()
        self._free_count_slots = list(range(limits.num_count_slots))
        self._isolation = Isolation()
        self._failed: list[Sequence] = []
        self._results = Results(kv_cache, drafter, self.finish, self.fail)

    def add(self, *sequences: Sequence) -> None:
        """Queue the sequences of one request."""
        self.waiting.add(sequences)

    def finish(self, sequence: Sequence, finish: Finish) -> None:
        """End a sequence, dropping any token of it that is still on the device."""
        if sequence.finish is None:
            if sequence.page_table.pages:
                self._stop_running(sequence)
                self._pool.release(sequence.mix)
            else:
                self.waiting.remove(sequence)
        sequence.finish = finish

    def fail(self, sequence: Sequence, finish: Finish) -> None:
        """End a sequence with an error, which `take_failed` will report."""
        self.finish(sequence, finish)
        self._failed.append(sequence)

    def take_failed(self) -> list[Sequence]:
        """The sequences that have ended with an error since the last call."""
        failed = self._failed
        self._failed = []
        return failed

    def clear_kv_cache(self) -> None:
        """Forget the KV cache and images' features. The running sequences will be recomputed."""
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.kv_cache.clear()
        self.features.clear()

    def recover(self, finish: Finish) -> bool:
        """Carry on after a step has raised. Returns False if no sequence can have caused that.

        Pages were promised but may not have been written, so every sequence that has started will
        be recomputed. One that ran alone, on trial, ends with `finish`. Or else trials begin.
        """
        self.clear_kv_cache()
        for sequence in self.waiting.preempted:
            sequence.rewind()
        while self._in_flight:
            self._pool.upload_again(self._in_flight.pop().plan.uploads)
        if culprit := self._isolation.on_trial:
            self._isolation.end()
            if culprit.finish is None:
                self.fail(culprit, finish)
            return True
        self._isolation.begin(self.waiting.preempted)
        return bool(self.waiting.preempted)

    def needs_result(self) -> bool:
        """Whether `update` must come before the next `schedule`.

        Drafts follow known tokens, and a trial's failure must be its own.
        """
        if not self._in_flight:
            return False
        if self._isolation.on_trial:
            return True
        if not self._drafter:
            return False
        has_drafts = any(sequence.draft_token_ids for sequence in self.running)
        return has_drafts or self._drafter.would_draft(self.running)

    def schedule(self) -> StepPlan | None:
        """Plan the next step. At most one earlier plan may still await its `update`."""
        if self._isolation.has_suspects:
            self._advance_trials()
        self.waiting.activate_lanes()
        self.features.start_step()
        scheduled: ScheduledTokens = {}
        num_preemptions = self.num_preemptions
        if self._limits.max_short_length:
            # All of a sequence's keys change with the factors, as they do in transformers.
            for sequence in [s for s in self.running if self._outgrows_short_rope(s)]:
                self._preempt(sequence)
                self.num_preemptions += 1
        budget = self._schedule_running(scheduled, self._limits.max_num_batched_tokens)
        # Not those admitted below, whose shared prefix may be written only in this very step.
        decoding = [s for s in scheduled if s.is_decoding] if self._drafter else []
        forks: Forks = {}
        if self.num_preemptions == num_preemptions:
            for sequence in [s for s in scheduled if s.unstarted_answers]:
                self._fork(sequence, scheduled[sequence], forks)
            budget = self._schedule_waiting(scheduled, forks, budget)
        if self._drafter:
            num_seqs = len(scheduled) + sum(map(len, forks.values()))
            self._drafter.draft(decoding, num_seqs, budget, self.kv_cache)
        if not scheduled:
            return None
        if self.features.wanted:
            self.features.make_room()
        batch = Batch(scheduled, forks, self._pool, self.features)
        self._in_flight.append(batch)
        return batch.plan

    def grammar_bitmasks(self) -> Bitmasks:
        """The masks for the samples of the one plan that is in flight."""
        (batch,) = self._in_flight
        return {
            index: bitmask
            for sequence, first_sample in batch.constrained.items()
            if sequence.finish is None
            for index, bitmask in enumerate(sequence.take_bitmasks(), first_sample)
            if bitmask
        }

    def update(self, result: StepResult, on_token: Callable[[Sequence], object]) -> None:
        """Apply the result of the oldest plan in flight. `on_token` may end its sequence."""
        self._results.hand_out(self._in_flight.popleft(), result, on_token)

    @property
    def _num_places(self) -> int:
        return self._limits.max_num_seqs - len(self.running)

    def _advance_trials(self) -> None:
        """Make a sequence that has passed its trial wait until the others have had theirs."""
        self._isolation.advance()
        if self.running and self._isolation.on_trial not in (None, self.running[0]):
            self._preempt(self.running[0])

    def _schedule_running(self, scheduled: ScheduledTokens, budget: int) -> int:
        """Continue the running sequences, oldest first. Returns the tokens left in the budget."""
        for sequence in self.running:
            if budget and not sequence.awaits_result:
                if not (num_tokens := self._num_tokens_to_run(sequence, budget)):
                    continue
                if not self._allocate(sequence, num_tokens):
                    break
                scheduled[sequence] = num_tokens
                budget -= num_tokens
        return budget

    def _schedule_waiting(self, scheduled: ScheduledTokens, forks: Forks, budget: int) -> int:
        """Admit waiting sequences while they fit. Returns the tokens left in the budget."""
        admissible = self._admissible(is_idle=not scheduled)
        while budget and self._num_places and (sequence := next(admissible, None)):
            if not self._admit(sequence, budget):
                break
            num_tokens = scheduled[sequence] = self._num_tokens_to_run(sequence, budget)
            self._allocate(sequence, num_tokens)  # admission has made sure of the room
            self._fork(sequence, num_tokens, forks)
            budget -= num_tokens
        return budget

    def _admissible(self, *, is_idle: bool) -> Iterator[Sequence]:
        if suspect := self._isolation.on_trial:
            return self.waiting.ready_among([] if self.running else [suspect], is_idle=is_idle)
        if self._isolation.has_suspects:
            return self.waiting.ready_among(list(self.waiting.preempted), is_idle=is_idle)
        return self.waiting.ready(is_idle=is_idle)

    def _admit(self, sequence: Sequence, budget: int) -> bool:
        """Start a sequence from its cached prefix, if it can run now and its forks will fit."""
        num_forks = self._num_forks_to_wait_for(sequence)
        if num_forks >= self._num_places:
            return False
        if self._outgrows_short_rope(sequence):
            sequence.switch_to_long_rope()
        num_cached = self.kv_cache.admit(
            sequence.page_table, len(sequence.token_ids), sequence.max_cached_tokens, num_forks
        )
        if num_cached is None:
            return False
        if sequence.images and not self._num_runnable(sequence, num_cached, budget):
            self.kv_cache.free(sequence.page_table)
            return False
        self.waiting.pop(sequence)
        self._start_running(sequence, num_cached, len(self.running))
        return True

    def _num_forks_to_wait_for(self, sequence: Sequence) -> int:
        """In a full batch places come free one by one, and each would compute the prompt again."""
        if not self.running or sequence not in sequence.unstarted_answers:
            return 0
        most = int(self._limits.max_num_seqs * _MAX_IDLE_FRACTION)
        return min(len(sequence.unstarted_answers) - 1, most)

    def _fork(self, parent: Sequence, num_tokens: int, forks: Forks) -> None:
        """If these tokens end a prompt, start its other answers from there, as far as they fit."""
        length = parent.num_prompt_tokens
        ends_prompt = parent.num_computed_tokens + num_tokens == len(parent.token_ids) == length
        if not (ends_prompt and parent.unstarted_answers) or self._isolation.has_suspects:
            return
        own = forks[parent] = {}
        first_place = self.running.index(parent) + 1  # so that rows which share pages are adjacent
        for sequence in list(itertools.islice(parent.unstarted_answers, self._num_places)):
            if parent.uses_long_rope:
                sequence.switch_to_long_rope()
            fork = self.kv_cache.fork(parent.page_table, sequence.page_table)
            if fork is None:
                return
            self.waiting.pop(sequence, is_fork=True)
            self._start_running(sequence, length, first_place + len(own))
            own[sequence] = fork

    def _start_running(self, sequence: Sequence, num_cached: int, place: int) -> None:
        self.running.insert(place, sequence)
        sequence.num_computed_tokens = num_cached
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = num_cached
            sequence.admitted_at = time.monotonic()
        if sequence.params.has_penalties:
            sequence.count_slot = self._free_count_slots.pop()

    def _outgrows_short_rope(self, sequence: Sequence) -> bool:
        limit = self._limits.max_short_length
        if limit is None or sequence.uses_long_rope:
            return False
        return len(sequence.token_ids) > limit and not sequence.awaits_result

    def _num_runnable(self, sequence: Sequence, start: int, budget: int) -> int:
        """How many of its tokens from `start` on the step can take. An image may leave it none."""
        num_tokens = min(len(sequence.token_ids) - start, budget)
        if sequence.images and start < sequence.num_prompt_tokens:
            return self.features.num_runnable(sequence, start, num_tokens)
        return num_tokens

    def _num_tokens_to_run(self, sequence: Sequence, budget: int) -> int:
        """How much of a sequence to run: all, unless a prompt's end would only cause padding.

        While a large batch is full and others wait, that end can share a step with their prompts.
        """
        num_tokens = self._num_runnable(sequence, sequence.num_computed_tokens, budget)
        if num_tokens <= 1 or not self._may_defer(sequence):
            return num_tokens
        first_row = self._limits.max_num_batched_tokens - budget
        num_rows = first_row + num_tokens
        sizes = [size for size in self._limits.padded_sizes if first_row < size <= num_rows]
        if not sizes or not 0 < num_rows - sizes[-1] < MAX_PADDING:
            return num_tokens
        sequence.num_deferrals += 1
        return sizes[-1] - first_row

    def _may_defer(self, sequence: Sequence) -> bool:
        return (
            sequence is self.running[-1]
            and sequence.num_deferrals < _MAX_DEFERRALS
            and not sequence.images
            and len(self.waiting) > 0
            and len(self.running) == self._limits.max_num_seqs >= _LARGE_BATCH
        )

    def _allocate(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give the next tokens their pages, preempting the youngest sequences if need be.

        Returns False if this one was preempted itself.
        """
        start = sequence.num_computed_tokens
        end = start + num_tokens
        while not self.kv_cache.allocate_slots(sequence.page_table, start, end):
            youngest = self.running[-1]
            self._preempt(youngest)
            self.num_preemptions += 1
            if youngest is sequence:
                return False
        self.kv_cache.commit(sequence.page_table, start, end, sequence.num_known_tokens)
        if sequence.images and start < sequence.num_prompt_tokens:
            self.features.use(sequence, start, end)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self.waiting.add_preempted(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.kv_cache.free(sequence.page_table)
        sequence.num_computed_tokens = 0
        sequence.num_proposer_tokens = 0
        if sequence.count_slot is not None:
            self._free_count_slots.append(sequence.count_slot)
            sequence.count_slot = None
            sequence.num_counted_tokens = 0
