"""The flags of the server's logs and metrics."""

import argparse
import functools
import logging
import os
import re

from ..errors import ConfigError, quote
from ..server.monitoring.config import MonitoringConfig
from ..utils.checks import Checker
from .flags import add_switch

_check = Checker(ConfigError)

_DEFAULTS = MonitoringConfig()
_LEVELS = logging.getLevelNamesMapping() | {"TRACE": 5}  # which is uvicorn's own
_LEVEL_NAMES = "debug, info, warning, error or critical"
_PREFIX = re.compile(r"([a-zA-Z_:][a-zA-Z0-9_:]*)?")
_STATS_SECONDS = (0.01, 86_400)


def add_monitoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("logs and metrics").add_argument
    switch = functools.partial(add_switch, add)
    add(
        "--log-level",
        metavar="LEVEL",
        help=f"One of {_LEVEL_NAMES}. Default: VLLM_LOGGING_LEVEL, or else info.",
    )
    add(
        "--uvicorn-log-level",
        metavar="LEVEL",
        help="Default: warning. Giving one above info also turns the access log off.",
    )
    switch("--disable-uvicorn-access-log", "Log no line for each request.")
    add(
        "--disable-access-log-for-endpoints",
        default="",
        metavar="PATH,...",
        help="Log no line for requests to these, such as /health,/metrics.",
    )
    switch("--disable-log-stats", "Log no line of throughput. The metrics stay.")
    add(
        "--log-stats-interval",
        type=float,
        default=os.environ.get("VLLM_LOG_STATS_INTERVAL") or _DEFAULTS.stats_interval,
        metavar="SECONDS",
        help=f"Default: VLLM_LOG_STATS_INTERVAL, or else {_DEFAULTS.stats_interval}.",
    )
    add(
        "--metrics-prefix",
        default=_DEFAULTS.metrics_prefix,
        metavar="TEXT",
        help="'vllm:' gives vLLM's names. Default: '%(default)s'.",
    )
    add(
        "--max-adapter-labels",
        type=int,
        default=_DEFAULTS.max_adapter_labels,
        metavar="N",
        help="Most adapters with metrics under their own names. Default: %(default)s.",
    )


def monitoring_config(options: argparse.Namespace) -> MonitoringConfig:
    if not _PREFIX.fullmatch(options.metrics_prefix):
        raise ConfigError(
            "--metrics-prefix may have ASCII letters, digits, '_' and ':', and no digit first, "
            f"unlike {quote(options.metrics_prefix)}"
        )
    _check.integer("--max-adapter-labels", options.max_adapter_labels, 0)
    _check.number("--log-stats-interval", options.log_stats_interval, *_STATS_SECONDS)
    level = _level("--log-level", options.log_level)
    if level is None:
        level = _level("VLLM_LOGGING_LEVEL", os.environ.get("VLLM_LOGGING_LEVEL") or None)
    uvicorn_level = _level("--uvicorn-log-level", options.uvicorn_log_level)
    # In vLLM the access log is uvicorn's, so launch lines silence it by that level too.
    is_quiet = options.disable_uvicorn_access_log or (uvicorn_level or 0) > logging.INFO
    return MonitoringConfig(
        metrics_prefix=options.metrics_prefix,
        max_adapter_labels=options.max_adapter_labels,
        log_level=level or _DEFAULTS.log_level,
        uvicorn_log_level=uvicorn_level or _DEFAULTS.uvicorn_log_level,
        has_access_log=not is_quiet,
        unlogged_paths=_paths(options.disable_access_log_for_endpoints),
        stats_interval=None if options.disable_log_stats else options.log_stats_interval,
        proxy_returns_request_id=getattr(options, "replicas", None) is not None,
    )


def _level(source: str, name: str | None) -> int | None:
    if name is None:
        return None
    if not (level := _LEVELS.get(name.strip().upper())):
        raise ConfigError(f"{source} must be {_LEVEL_NAMES}, not {quote(name)}")
    return level


def _paths(listed: str) -> tuple[str, ...]:
    paths = tuple(filter(None, map(str.strip, listed.split(","))))
    if not all(path.startswith("/") for path in paths):
        flag = "--disable-access-log-for-endpoints"
        raise ConfigError(f"{flag} takes paths that start with '/', not {quote(listed)}")
    return paths
