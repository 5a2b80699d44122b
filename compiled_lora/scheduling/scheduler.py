"""Continuous batching. Prefill and decode are one rule: run the tokens that are not yet cached.

The scheduler runs one step ahead of the results. Pages and pool space are reused at once when a
sequence ends, which is safe because the device runs steps in order.
"""

from collections import deque
from typing import NamedTuple

from ..step import Edit, Limits, Mix, Placement, Plan, Result, Sample, Score, Span
from .pages import PagePool
from .queue import Queue
from .residency import Fetch, Residency, tiles_of
from .sequence import Sequence


class _Launched(NamedTuple):
    """Whose samples and scores a plan holds, in order."""

    sampled: list[Sequence]
    scored: list[Sequence]


class Scheduler:
    def __init__(self, limits: Limits, fetch: Fetch, *, prefix_caching: bool = True) -> None:
        self.limits = limits
        self.pages = PagePool(limits.pages)
        self.residency = Residency(limits, fetch)
        self.preemptions = 0
        self._prefix_caching = prefix_caching
        self._waiting = Queue(self.residency)
        self._running: list[Sequence] = []
        """Oldest first."""
        self._launched: deque[_Launched] = deque()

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

    def schedule(self) -> Plan | None:
        """Plan the next step. At most one earlier plan may still await `commit`."""
        work: list[tuple[Sequence, int]] = []
        budget, preemptions = self.limits.step_tokens, self.preemptions
        for sequence in self._running:
            if budget and not sequence.must_wait:
                count = min(len(sequence.tokens) - sequence.cached, budget)
                if not self._make_room(sequence, count):
                    break
                self._reserve(sequence, count)
                work.append((sequence, count))
                budget -= count
        places = self.limits.step_sequences - len(self._running)
        is_open = budget and self.preemptions == preemptions
        for sequence in self._waiting.ready(places if is_open else 0, is_idle=not work):
            if not self._admit(sequence):
                break
            count = min(len(sequence.tokens) - sequence.cached, budget)
            self._reserve(sequence, count)
            work.append((sequence, count))
            if not (budget := budget - count):
                break
        return self._plan(work) if work else None

    def end_failed(self) -> list[Sequence]:
        """End, and return, the sequences whose weights the last `schedule` could not get."""
        failed, self._waiting.failed = self._waiting.failed, []
        for sequence, error in failed:
            self.finish(sequence, "error", str(error))
        return [sequence for sequence, _ in failed]

    def commit(self, result: Result) -> list[Sequence]:
        """Apply the oldest launched plan's result. Returns the sequences that gained a token."""
        sampled, scored = self._launched.popleft()
        for sequence, logprobs in zip(scored, result.scores, strict=True):
            sequence.prompt_logprobs += logprobs
        advanced = []
        for index, (sequence, token) in enumerate(zip(sampled, result.tokens, strict=True)):
            if sequence.finish_reason is None:
                advanced.append(sequence)
                if sequence.params.logprobs is not None:
                    sequence.logprobs.append(result.logprobs[index])
                if reasons := sequence.accept(token):
                    self.finish(sequence, *reasons)
        return advanced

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
        sequence.cached = len(prefix) * self.limits.page_size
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
        # A page that ends in a placeholder is published a step later, hence the - 1.
        if self._prefix_caching:
            for index in range(
                max(sequence.cached - 1, 0) // size, min(end, sequence.known) // size
            ):
                self.pages.publish(sequence.pages[index], sequence.page_key(index, size))

    def _suspend(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.pages.release(sequence.pages)
        self.residency.release(sequence.mix)
        del sequence.pages[:]
        sequence.cached = 0

    def _plan(self, work: list[tuple[Sequence, int]]) -> Plan:
        """Lay the work out in rows, ordered by adapter so that a block of rows uses few tiles."""
        groups: dict[Mix, list[tuple[Sequence, int]]] = {}
        for item in work:
            groups.setdefault(item[0].mix, []).append(item)
        spans: list[Span] = []
        samples: list[Sample] = []
        scores: list[Score] = []
        adapters: list[Placement] = []
        scales: list[float] = []
        edits: list[Edit] = []
        launched, row, tiles = _Launched([], []), 0, (0, 0)
        for mix, members in groups.items():
            tiles = (tiles[1], tiles[1] + tiles_of(mix))
            adapters += (self.residency.placement(adapter) for adapter, _ in mix)
            scales += (scale for _, scale in mix)
            first_row, first_sample = row, len(samples)
            for sequence, count in members:
                start, end = sequence.cached, sequence.cached + count
                tokens, pages = sequence.tokens[start:end], sequence.pages[:]
                spans.append(Span(tokens, start, pages, tiles, sequence.adapted_from))
                sequence.cached = end
                if sequence.unscored and (score := sequence.start_score(row - start)):
                    scores.append(score)
                    launched.scored.append(sequence)
                row += count
                if end == len(sequence.tokens):
                    samples.append(sequence.start_sample(row - 1, len(samples)))
                    launched.sampled.append(sequence)
            if editing := [(self.residency.placement(a), s) for a, s in mix if a.vocab_size]:
                edits.append(
                    Edit(editing, slice(first_row, row), slice(first_sample, len(samples)))
                )
        self._launched.append(launched)
        return Plan(spans, samples, scores, adapters, scales, self.residency.take_uploads(), edits)
