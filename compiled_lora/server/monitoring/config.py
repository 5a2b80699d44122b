"""What the server logs, and how it names its metrics."""

import logging
from collections.abc import Collection
from typing import NamedTuple


class MonitoringConfig(NamedTuple):
    """The settings of logs and metrics."""

    metrics_prefix: str = "compiled_lora:"
    max_adapter_labels: int = 100
    log_level: int = logging.INFO
    uvicorn_log_level: int = logging.WARNING
    has_access_log: bool = True
    unlogged_paths: Collection[str] = ()
    stats_interval: float | None = 10.0
    """Seconds between two lines of throughput, or None for no such line."""
    proxy_returns_request_id: bool = False
    """Ray Serve's does, so that a header of ours would be a second one."""
