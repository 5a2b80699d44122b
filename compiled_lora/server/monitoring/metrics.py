"""Names an engine's metrics: vLLM's under our prefix, and the same again by adapter."""

import time
from collections.abc import Iterable, Mapping

from ..config import ServingConfig
from .counts import Counts
from .exposition import Exposition
from .snapshot import EngineSnapshot

# Each of these tables goes by the field that has the value.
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
    "images_encoded_total": "Images that the vision tower has run on.",
}
_SPECULATION = {
    "num_drafts": "Times that a request's drafts were verified.",
    "num_draft_tokens": "Drafted tokens.",
    "num_accepted_tokens": "Drafted tokens that were accepted.",
}
_TOKENS = (
    ("prompt_tokens", "prompt_tokens_total", "Prompt tokens."),
    ("generation_tokens", "generation_tokens_total", "Generated tokens."),
    ("cached_tokens", "prefix_cache_hits_total", "Prompt tokens found in the prefix cache."),
)
_LATENCIES = (
    ("queue", "request_queue_time_seconds", "Arrival to a place in the batch."),
    ("first_token", "time_to_first_token_seconds", "Arrival to first token."),
    ("inter_token", "inter_token_latency_seconds", "One token to the next."),
    ("end_to_end", "e2e_request_latency_seconds", "Arrival to last token."),
)


def engine_metrics(snapshot: EngineSnapshot, config: ServingConfig) -> bytes:
    """A snapshot in Prometheus's text format."""
    page = Exposition(config.monitoring.metrics_prefix, config.model_names[0])
    for name, value in snapshot.stats._asdict().items():
        page.add(name, _ENGINE_STATS[name], {page.labels(): value})
    _add_for_routers(page, snapshot)
    queries = {page.labels(): snapshot.total.prompt_tokens}
    page.add("prefix_cache_queries_total", "Prompt tokens looked up.", queries)
    _add_counts(page, "", {page.labels(): snapshot.total})
    by_adapter = {page.labels(lora_name=name): each for name, each in snapshot.by_adapter.items()}
    _add_counts(page, "lora_", by_adapter)
    resident = {
        page.labels(lora_name=name, tier=tier): count
        for tier, by_label in snapshot.resident.items()
        for name, count in by_label.items()
    }
    page.add("lora_resident", "Adapters whose weights are in a tier of memory.", resident)
    drafts = {page.labels(lora_name=name): each for name, each in snapshot.acceptance.items()}
    for field, text in _SPECULATION.items():
        page.add(f"spec_decode_{field}_total", text, _field(drafts, field))
    return page.encode()


def _add_for_routers(page: Exposition, snapshot: EngineSnapshot) -> None:
    """The two series whose labels the Kubernetes inference gateway and TRL read."""
    adapters = page.labels(
        max_lora=snapshot.max_loras,
        running_lora_adapters=_listed(snapshot.running_adapters),
        waiting_lora_adapters=_listed(snapshot.waiting_adapters),
    )
    # It takes the series with the greatest value for the newest.
    page.add("lora_requests_info", "Adapters with requests, at this time.", {adapters: time.time()})
    cache = page.labels(
        block_size=snapshot.page_size,
        num_gpu_blocks=snapshot.num_pages,
        kv_cache_size_tokens=snapshot.page_size * snapshot.num_pages,
    )
    page.add("cache_config_info", "The size of the KV cache, in pages.", {cache: 1})


def _add_counts(page: Exposition, prefix: str, by_labels: Mapping[str, Counts]) -> None:
    finished = {
        f'{labels},finished_reason="{reason}"': count
        for labels, counts in by_labels.items()
        for reason, count in counts.finished.items()
    }
    page.add(f"{prefix}request_success_total", "Sequences that have ended.", finished)
    for field, name, text in _TOKENS:
        page.add(prefix + name, text, _field(by_labels, field))
    for field, name, text in _LATENCIES:
        values = ((labels, getattr(counts, field)) for labels, counts in by_labels.items())
        page.add_histogram(prefix + name, text, values)


def _field(by_labels: Mapping[str, object], field: str) -> dict[str, float]:
    return {labels: getattr(each, field) for labels, each in by_labels.items()}


def _listed(names: Iterable[str]) -> str:
    """A name with a comma is left out, since it would be read as the names of others."""
    return ",".join(sorted(name for name in names if "," not in name))
