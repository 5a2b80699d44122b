"""What an engine reports of itself: its start-up, its load, and what came of speculation."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

logger = logging.getLogger(__name__)


@dataclass
class CompileStats:
    """What start-up did and how long it took. The first four counts are summed over the ranks."""

    traces: int = 0
    pieces_compiled: int = 0
    pieces_loaded: int = 0
    graphs_captured: int = 0
    fusions: dict[str, int] = field(default_factory=dict)
    """For each pass, its rewrites in the distinct pieces that were compiled or loaded."""
    cache_key: str | None = None
    """The compile cache's entry for this engine; None if it could not be stored, or has none."""
    seconds: dict[str, float] = field(default_factory=dict)
    """For each phase of start-up, its wall time, less that of the phases inside it."""

    def add_rank(self, other: "CompileStats") -> None:
        """Count another rank's start-up too."""
        self.traces += other.traces
        self.pieces_compiled += other.pieces_compiled
        self.pieces_loaded += other.pieces_loaded
        self.graphs_captured += other.graphs_captured
        self.cache_key = other.cache_key and self.cache_key

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block under this name, and log that it has begun."""
        if name not in self.seconds:
            logger.info("%s ...", name)
        self.seconds.setdefault(name, 0.0)
        counted = sum(self.seconds.values())
        start = time.perf_counter()
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - inner


class EngineStats(NamedTuple):
    """An engine's load between two steps. Each field is a metric of the server."""

    num_requests_running: int
    num_requests_waiting: int
    num_preemptions_total: int
    kv_cache_usage_perc: float
    lora_adapters: int
    lora_pool_usage_perc: float
    lora_host_bytes: int
    lora_loads_total: int
    lora_evictions_total: int
    lora_waits_total: int
    images_encoded_total: int


@dataclass(frozen=True)
class Acceptance:
    """How many drafted tokens the model has verified, and how many it accepted."""

    num_drafts: int = 0
    """Times that a request's drafts were verified."""
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0

    @property
    def rate(self) -> float:
        return self.num_accepted_tokens / (self.num_draft_tokens or 1)

    def __add__(self, other: "Acceptance") -> "Acceptance":
        return Acceptance(
            self.num_drafts + other.num_drafts,
            self.num_draft_tokens + other.num_draft_tokens,
            self.num_accepted_tokens + other.num_accepted_tokens,
        )
