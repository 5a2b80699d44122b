"""Prometheus metrics, with vLLM's names under our prefix."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...api.stats import Acceptance, EngineStats

if TYPE_CHECKING:
    from ...engine.request_state import RequestState

_PREFIX = "compiled_lora:"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ENGINE_STATS = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences in the queue.",
    "kv_cache_usage_perc": "Fraction of the KV cache that requests hold, from 0 to 1.",
    "num_preemptions_total": "Sequences put back for lack of KV cache.",
    "lora_adapters": "Adapters that are registered.",
    "lora_pool_usage_perc": "Fraction of the device pool that holds adapters, from 0 to 1.",
    "lora_host_bytes": "Host memory that holds adapters.",
    "lora_loads_total": "Adapters given a place in the device pool.",
    "lora_evictions_total": "Adapters evicted from the device pool.",
    "lora_waits_total": "Times that a mix of adapters had to wait for room in the pool.",
}
_SPECULATION = {
    "num_drafts": "Times that a request's drafts were verified.",
    "num_draft_tokens": "Drafted tokens.",
    "num_accepted_tokens": "Drafted tokens that were accepted.",
}


class Metrics:
    """One engine's metrics. Use it only on the thread that steps."""

    def __init__(
        self,
        model: str,
        stats: Callable[[], EngineStats],
        acceptance: Mapping[str | None, Acceptance],
    ) -> None:
        self._model = model
        self._stats = stats
        self._acceptance = acceptance
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, text, ["model_name", *labels], registry=self._registry)

        def histogram(name: str, text: str) -> Histogram:
            family = Histogram(
                _PREFIX + name, text, ["model_name"], registry=self._registry, buckets=_SECONDS
            )
            return family.labels(model)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens.").labels(model)
        self.generation_tokens = counter("generation_tokens", "Generated tokens.").labels(model)
        self.prefix_queries = counter("prefix_cache_queries", "Tokens looked up.").labels(model)
        self.prefix_hits = counter("prefix_cache_hits", "Tokens found.").labels(model)
        self._finished = counter("request_success", "Sequences that have ended.", "finished_reason")
        self.first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.inter_token = histogram("inter_token_latency_seconds", "One token to the next.")
        self.end_to_end = histogram("e2e_request_latency_seconds", "Arrival to last token.")

    def count_finished(self, reason: str) -> None:
        self._finished.labels(self._model, reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Give the registry the values that the engine keeps itself."""
        for name, value in self._stats()._asdict().items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(_PREFIX + name, _ENGINE_STATS[name], labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        for name, text in _SPECULATION.items():
            labels = ["model_name", "lora_name"]
            family = CounterMetricFamily(f"{_PREFIX}spec_decode_{name}", text, labels=labels)
            for adapter, counts in self._acceptance.items():
                family.add_metric([self._model, adapter or ""], getattr(counts, name))
            yield family


class RequestTimer:
    """Turns one request's events into latencies and counts."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics = metrics
        self._arrival = arrival
        self._last_token: float | None = None
        self._num_counted = 0

    def observe(self, request: "RequestState", now: float) -> None:
        has_tokens = request.num_output_tokens > self._num_counted
        if has_tokens:
            self._observe_tokens(request, now)
        if request.finished:
            if has_tokens:  # and so was not cut short
                self._metrics.end_to_end.observe(now - self._arrival)
            for finish in filter(None, (sequence.finish for sequence in request.sequences)):
                self._metrics.count_finished(finish.reason)

    def _observe_tokens(self, request: "RequestState", now: float) -> None:
        metrics = self._metrics
        if self._last_token is None:
            metrics.first_token.observe(now - self._arrival)
            metrics.prompt_tokens.inc(len(request.prompt.token_ids))
            metrics.prefix_queries.inc(len(request.prompt.token_ids))
            metrics.prefix_hits.inc(request.num_cached_tokens)
        else:
            metrics.inter_token.observe(now - self._last_token)
        metrics.generation_tokens.inc(request.num_output_tokens - self._num_counted)
        self._last_token = now
        self._num_counted = request.num_output_tokens
