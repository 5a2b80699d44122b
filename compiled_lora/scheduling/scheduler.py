"""Continuous batching. Prefill and decode are one rule: run the tokens that are not yet cached.

The scheduler runs one step ahead of the results. Pages and pool space are reused at once when a
sequence ends, which is safe because the device runs steps in order.
"""

from collections import deque
from collections.abc import Callable

from ..step import MOST_PADDING, Limits, Plan, Result
from .pages import PagePool
from .queue import Queue
from .residency import Fetch, Residency
from .rows import Launched, Work, lay_out
from .sequence import Sequence
from .speculation import Speculation

_LARGE_BATCH = 128
"""From here on a place that stands idle for a step costs less than padding does."""
_MOST_TRIMS = 6


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        fetch: Fetch,
        speculation: Speculation | None = None,
        *,
        prefix_caching: bool = True,
    ) -> None:
        self.limits = limits
        self.pages = PagePool(limits.pages)
        self.residency = Residency(limits, fetch)
        self.preemptions = 0
        self._prefix_caching, self._speculation = prefix_caching, speculation
        self._waiting = Queue(self.residency)
        self._running: list[Sequence] = []
        """Oldest first."""
        self._launched: deque[Launched] = deque()

    def readings(self) -> dict[str, float]:
        limits, residency = self.limits, self.residency
        return {
            "num_requests_running": len(self._running),
            "num_requests_waiting": len(self._waiting),
            "num_preemptions_total": self.preemptions,
            "kv_cache_usage_perc": 1 - self.pages.available / limits.pages,
            "lora_pool_usage_perc": residency.used / (limits.pool_size or 1),
            "lora_loads_total": residency.loads,
            "lora_evictions_total": residency.evictions,
            "lora_waits_total": self._waiting.waits,
        }

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def finish(self, sequence: Sequence, reason: str, stop_reason: int | str | None = None) -> None:
        """End a sequence, dropping any token of it that is still on the device."""
        if sequence.finish_reason is None:
            if sequence.pages:
                self._suspend(sequence)
            else:
                self._waiting.remove(sequence)
        sequence.finish_reason, sequence.stop_reason = reason, stop_reason

    def needs_result(self) -> bool:
        """Whether to `commit` before the next `schedule`, since drafts follow known tokens."""
        if not (self._speculation and self._launched):
            return False
        running = self._running
        return any(s.drafts for s in running) or self._speculation.would_draft(running)

    def schedule(self) -> Plan | None:
        """Plan the next step. At most one earlier plan may still await `commit`."""
        work: Work = []
        budget, preemptions = self.limits.step_tokens, self.preemptions
        for sequence in self._running:
            if budget and not sequence.must_wait:
                count = self._next_count(sequence, budget)
                if not self._make_room(sequence, count):
                    break
                self._reserve(sequence, count)
                work.append((sequence, count))
                budget -= count
        # Not those admitted below, whose shared prefix may be written only in this very step.
        decoding = [s for s, _ in work if s.is_decoding] if self._speculation else []
        places = self.limits.step_sequences - len(self._running)
        is_open = budget and self.preemptions == preemptions
        for sequence in self._waiting.ready(places if is_open else 0, is_idle=not work):
            if not self._admit(sequence):
                break
            count = self._next_count(sequence, budget)
            self._reserve(sequence, count)
            work.append((sequence, count))
            if not (budget := budget - count):
                break
        if self._speculation:
            self._speculation.draft(decoding, len(work), budget, self.pages)
        if not work:
            return None
        plan, launched = lay_out(work, self.residency)
        self._launched.append(launched)
        return plan

    def end_failed(self) -> list[Sequence]:
        """End, and return, the sequences whose weights the last `schedule` could not get."""
        failed, self._waiting.failed = self._waiting.failed, []
        for sequence, error in failed:
            self.finish(sequence, "error", str(error))
        return [sequence for sequence, _ in failed]

    def commit(self, result: Result, on_token: Callable[[Sequence], object] = id) -> None:
        """Apply the oldest launched plan's result. `on_token` may `finish` its sequence."""
        sampled, scored = self._launched.popleft()
        for sequence, logprobs in zip(scored, result.scores, strict=True):
            sequence.prompt_logprobs += logprobs
        first = 0
        for sequence, drafts in sampled:
            if sequence.finish_reason is None:
                accepted = self._take_tokens(sequence, result, first, drafts, on_token)
                if drafts and self._speculation:
                    self._speculation.settle(sequence, accepted)
            first += drafts + 1

    def _take_tokens(
        self,
        sequence: Sequence,
        result: Result,
        first: int,
        drafts: int,
        on_token: Callable[[Sequence], object],
    ) -> int:
        """Take samples while they bear out the drafts. Returns how many did.

        A draft is thus accepted with the probability that the model gives it, and is otherwise
        replaced by a draw from the rest: rejection sampling, for a proposer that is certain.
        """
        accepted = 0
        while True:
            token = result.tokens[first + accepted]
            if sequence.params.logprobs is not None:
                sequence.logprobs.append(result.logprobs[first + accepted])
            if reasons := sequence.accept(token):
                self.finish(sequence, *reasons)
            on_token(sequence)
            if accepted == drafts or token != sequence.drafts[accepted]:
                return accepted
            accepted += 1
            if sequence.finish_reason:
                return accepted
            sequence.accept_draft()

    def _next_count(self, sequence: Sequence, budget: int) -> int:
        """All that is not cached, unless the end of a prompt would only cost a step its padding.

        While a large batch is full and others wait, that end can share a step with their prompts.
        """
        count, limits = min(len(sequence.tokens) - sequence.cached, budget), self.limits
        if count == 1 or sequence is not self._running[-1] or sequence.trims == _MOST_TRIMS:
            return count
        if not (self._waiting and len(self._running) == limits.step_sequences >= _LARGE_BATCH):
            return count
        before = limits.step_tokens - budget
        sizes = [size for size in limits.padded_sizes if before < size <= before + count]
        if not sizes or not 0 < before + count - sizes[-1] < MOST_PADDING:
            return count
        sequence.trims += 1
        return sizes[-1] - before

    def _missing_pages(self, tokens: int, pages: int) -> int:
        return -(-tokens // self.limits.page_size) - pages

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempt the youngest sequences until this one has its pages, or is preempted itself."""
        missing = self._missing_pages(sequence.cached + count, len(sequence.pages))
        while missing > 0 and missing > self.pages.available:
            youngest = self._running[-1]
            self._suspend(youngest)
            self._waiting.add(youngest, first=True)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        """Start a sequence from its cached prefix, if its whole prompt will then fit."""
        prefix = self._cached_prefix(sequence)
        missing = self._missing_pages(len(sequence.tokens), len(prefix))
        if missing > self.pages.available - self.pages.count_idle(prefix):
            return False
        self._waiting.start(sequence)
        self._running.append(sequence)
        self.pages.hold(prefix)
        sequence.pages.extend(prefix)
        sequence.cached, sequence.published = len(prefix) * self.limits.page_size, len(prefix)
        if sequence.reused is None:
            sequence.reused = sequence.cached
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        prefix: list[int] = []
        if self._prefix_caching and not sequence.unscored:
            # The last token must run, to give logits.
            for index in range((sequence.known - 1) // self.limits.page_size):
                page = self.pages.find(sequence.page_key(index, self.limits.page_size))
                if page is None:
                    break
                prefix.append(page)
        return prefix

    def _reserve(self, sequence: Sequence, count: int) -> None:
        """Give the next `count` tokens their pages, and publish the pages that are then full."""
        size, end = self.limits.page_size, sequence.cached + count
        while len(sequence.pages) * size < end:
            sequence.pages.append(self.pages.allocate())
        # Others may use a page in the step that fills it: each layer writes before it attends.
        # One that ends in a placeholder or a draft waits until that token is known.
        while (
            self._prefix_caching
            and (index := sequence.published) < min(end, sequence.known) // size
        ):
            self.pages.publish(sequence.pages[index], sequence.page_key(index, size))
            sequence.published += 1

    def _suspend(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.pages.release(sequence.pages)
        self.residency.release(sequence.mix)
        del sequence.pages[:]
        sequence.cached = sequence.proposer_cached = 0
