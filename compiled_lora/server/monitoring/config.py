"""What the server logs, and how it names its metrics."""

from typing import NamedTuple


class MonitoringConfig(NamedTuple):
    """The settings of logs and metrics."""

    metrics_prefix: str = "compiled_lora:"
