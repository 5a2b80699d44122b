"""Logs a line of throughput and load now and then, while the engine has work."""

import contextlib
import logging
import time
from typing import NamedTuple

from ...api.stats import EngineStats
from ...engine.loop import EngineLoop
from .counts import Counts

logger = logging.getLogger(__name__)


class _Reading(NamedTuple):
    """The engine at one moment."""

    at: float
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int
    stats: EngineStats


def log_throughput(loop: EngineLoop, total: Counts, interval: float) -> None:
    """Run until the loop stops, on a thread of its own."""

    def read() -> _Reading:
        return _Reading(
            time.monotonic(),
            total.prompt_tokens,
            total.cached_tokens,
            total.generation_tokens,
            loop.core.stats(),
        )

    with contextlib.suppress(ValueError, RuntimeError):  # how a stopped loop refuses a call
        before = loop.call(read).result()
        while True:
            time.sleep(interval)
            now = loop.call(read).result()
            _log(before, now)
            before = now


def _log(before: _Reading, now: _Reading) -> None:
    stats = now.stats
    num_prompt = now.prompt_tokens - before.prompt_tokens
    num_generated = now.generation_tokens - before.generation_tokens
    if not (num_prompt + num_generated or stats.num_requests_running or stats.num_requests_waiting):
        return
    seconds = now.at - before.at
    logger.info(
        "throughput: %.1f prompt and %.1f generated tokens/s; %d running, %d waiting, "
        "%d preempted; KV cache %.1f%%; prefix cache hits %.1f%%; adapter pool %.1f%%",
        num_prompt / seconds,
        num_generated / seconds,
        stats.num_requests_running,
        stats.num_requests_waiting,
        stats.num_preemptions_total - before.stats.num_preemptions_total,
        100 * stats.kv_cache_usage_perc,
        100 * (now.cached_tokens - before.cached_tokens) / (num_prompt or 1),
        100 * stats.lora_pool_usage_perc,
    )
