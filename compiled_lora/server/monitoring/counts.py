"""Counts requests, tokens and latencies on the thread that steps, in plain numbers and lists."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Final

from ...scheduler.finish import POOLED
from .labels import BASE, ByAdapter

if TYPE_CHECKING:
    from ...engine.request_state import RequestState

BUCKETS: Final = (
    *(0.002, 0.003, 0.004, 0.005, 0.006, 0.008, 0.01, 0.0125, 0.015, 0.02, 0.025),
    *(0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0),
)
"""Upper bounds, in seconds. A GPU's steps fall among the first row's."""


@dataclass
class Latencies:
    """A histogram."""

    by_bucket: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    """Not cumulative. The last is for what lies above every bound."""
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.by_bucket[bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


@dataclass
class Counts:
    """What has come of the requests of one adapter, or of all."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    finished: dict[str, int] = field(default_factory=dict)
    """Sequences that have ended, by their reason."""
    queue: Latencies = field(default_factory=Latencies)
    first_token: Latencies = field(default_factory=Latencies)
    inter_token: Latencies = field(default_factory=Latencies)
    end_to_end: Latencies = field(default_factory=Latencies)


class RequestCounter:
    """Adds one request's events to the total, and to the counts of each of its adapters."""

    def __init__(self, total: Counts, by_adapter: ByAdapter[Counts], arrival: float) -> None:
        self._total = total
        self._by_adapter = by_adapter
        self._arrival = arrival
        self._counts: list[Counts] = []
        """Those that it adds to, from its first token on."""
        self._last_token = 0.0
        self._num_counted = 0

    def observe(self, request: "RequestState", now: float) -> None:
        """Take in what a step has done for the request."""
        num_new = request.num_output_tokens - self._num_counted
        if num_new:
            if self._num_counted:
                # This runs for every token, so it calls no function of ours.
                gap = now - self._last_token
                bucket = bisect_left(BUCKETS, gap)
                for counts in self._counts:
                    counts.generation_tokens += num_new
                    counts.inter_token.by_bucket[bucket] += 1
                    counts.inter_token.seconds += gap
            else:
                self._observe_start(request, now)
            self._num_counted += num_new
            self._last_token = now
        if request.finished:
            first = request.sequences[0]
            has_pooled = first.is_pooled and first.finish == POOLED
            if has_pooled:
                self._observe_start(request, now)
            self._observe_end(request, now, was_cut_short=not (num_new or has_pooled))

    def _observe_start(self, request: "RequestState", now: float) -> None:
        self._counts = self._find_counts(request)
        admitted_at = request.sequences[0].admitted_at or now
        for counts in self._counts:
            counts.prompt_tokens += len(request.prompt.token_ids)
            counts.cached_tokens += request.num_cached_tokens
            counts.generation_tokens += request.num_output_tokens
            counts.queue.add(admitted_at - self._arrival)
            if request.num_output_tokens:
                counts.first_token.add(now - self._arrival)

    def _observe_end(self, request: "RequestState", now: float, *, was_cut_short: bool) -> None:
        reasons = [sequence.finish.reason for sequence in request.sequences if sequence.finish]
        for counts in self._find_counts(request):
            if not was_cut_short:
                counts.end_to_end.add(now - self._arrival)
            for reason in reasons:
                counts.finished[reason] = counts.finished.get(reason, 0) + 1

    def _find_counts(self, request: "RequestState") -> list[Counts]:
        found = (self._by_adapter.use(name or BASE) for name in request.adapter_names())
        # Several adapters of a mix may share the label of the rest.
        return [self._total, *{id(counts): counts for counts in found}.values()]
