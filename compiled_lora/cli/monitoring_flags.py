"""The flags of the server's logs and metrics."""

import argparse

from ..server.monitoring.config import MonitoringConfig


def add_monitoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("logs and metrics").add_argument
    add("--metrics-prefix", default="compiled_lora:", help="Default: compiled_lora:.")


def monitoring_config(options: argparse.Namespace) -> MonitoringConfig:
    return MonitoringConfig(metrics_prefix=options.metrics_prefix)
