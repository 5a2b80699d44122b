"""Prometheus metrics, with vLLM's names under our prefix."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..stats import Acceptance

_PREFIX = "compiled_lora:"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_READINGS = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences in the queue.",
    "kv_cache_usage_perc": "Share of the KV cache that requests hold, from 0 to 1.",
    "num_preemptions_total": "Sequences put back for lack of KV cache.",
    "lora_adapters": "Adapters that are registered.",
    "lora_pool_usage_perc": "Share of the device pool that holds adapters, from 0 to 1.",
    "lora_host_bytes": "Host memory that holds adapters.",
    "lora_loads_total": "Adapters given a place in the device pool.",
    "lora_evictions_total": "Adapters evicted from the device pool.",
    "lora_waits_total": "Sequences that had to wait for room for their adapters.",
}
_SPECULATION = {
    "num_drafts": "Times that a request's drafts were verified.",
    "num_draft_tokens": "Drafted tokens.",
    "num_accepted_tokens": "Drafted tokens that were accepted.",
}


class Metrics:
    def __init__(
        self,
        model: str,
        readings: Callable[[], Mapping[str, float]],
        acceptance: Mapping[str | None, Acceptance],
    ) -> None:
        self.registry = CollectorRegistry()
        self._model, self._readings, self._acceptance = model, readings, acceptance
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, text, ["model_name", *labels], registry=self.registry)

        def histogram(name: str, text: str) -> Histogram:
            labels, registry = ["model_name"], self.registry
            return Histogram(
                _PREFIX + name, text, labels, registry=registry, buckets=_SECONDS
            ).labels(model)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens.").labels(model)
        self.generation_tokens = counter("generation_tokens", "Generated tokens.").labels(model)
        self.prefix_queries = counter("prefix_cache_queries", "Tokens looked up.").labels(model)
        self.prefix_hits = counter("prefix_cache_hits", "Tokens found.").labels(model)
        self._finished = counter("request_success", "Sequences that have ended.", "finished_reason")
        self.first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.inter_token = histogram("inter_token_latency_seconds", "One token to the next.")
        self.end_to_end = histogram("e2e_request_latency_seconds", "Arrival to last token.")

    def count_finished(self, reason: str, sequences: int = 1) -> None:
        self._finished.labels(self._model, reason).inc(sequences)

    def collect(self) -> Iterator[Metric]:
        for name, value in self._readings().items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(_PREFIX + name, _READINGS[name], labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        for name, text in _SPECULATION.items():
            labels = ["model_name", "lora_name"]
            family = CounterMetricFamily(f"{_PREFIX}spec_decode_{name}", text, labels=labels)
            for adapter, counts in self._acceptance.items():
                family.add_metric([self._model, adapter or ""], getattr(counts, name))
            yield family
