"""Starts the log of one of the server's processes."""

import logging

from ...utils.logs import log_as_service
from .config import MonitoringConfig


def start_logging(config: MonitoringConfig) -> None:
    """Calling it again is harmless."""
    log_as_service(config.log_level)
    logging.getLogger("uvicorn").setLevel(config.uvicorn_log_level)
