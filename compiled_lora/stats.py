"""What start-up did and how long it took."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


@dataclass
class CompileStats:
    """Counts since the engine's construction."""

    traces: int = 0
    pieces_compiled: int = 0
    pieces_loaded: int = 0
    graphs_captured: int = 0
    fusions: dict[str, int] = field(default_factory=dict)
    """For each pass, its rewrites in the distinct pieces."""
    seconds: dict[str, float] = field(default_factory=dict)
    """For each phase of start-up, its wall time. Phases do not overlap."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        logger.info("%s ...", name)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
