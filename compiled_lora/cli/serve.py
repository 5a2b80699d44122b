"""`compiled-lora serve`: the OpenAI-compatible server."""

import argparse
import os

from ..api.config import EngineConfig
from ..errors import ConfigError
from ..server.config import HttpConfig
from ..utils.checks import Checker
from ..utils.imports import needing_extra
from .flags import Subcommands, engine_settings, start_llm
from .serving_flags import add_serving_flags, serving_config

_check = Checker(ConfigError)


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Serve OpenAI's completions and chat routes, with vLLM's adapter routes."
    parser = commands.add_parser("serve", help=text, description=text)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="Default: 127.0.0.1.")
    add("--port", type=int, default=8000, help="Default: 8000. 0 takes a free one.")
    add("--api-key", nargs="+", metavar="KEY", help="Guards /v1. Default: VLLM_API_KEY, if set.")
    add(
        "--allow-runtime-lora-updating",
        action="store_true",
        help="Add the load and unload routes, as VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does.",
    )
    add(
        "--max-queued-requests",
        type=int,
        default=4096,
        metavar="N",
        help="Most answers running or waiting; more get a 429. Default: 4096.",
    )
    add("--replicas", type=int, metavar="N", help="Run so many engines on Ray Serve.")
    add_serving_flags(parser)


def run(options: argparse.Namespace) -> None:
    if EngineConfig.from_arguments(options.model, engine_settings(options)).torchrun_rank:
        start_llm(options)  # runs rank 0's steps, and ends the process
    _check.integer("--max-queued-requests", options.max_queued_requests, 1)
    config = serving_config(options)
    keys = options.api_key or [key for key in [os.environ.get("VLLM_API_KEY")] if key]
    if not all(keys):
        raise ConfigError("--api-key must not be empty")
    allowed = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower()
    with needing_extra("serve"):
        from ..server.cluster import serve_replicas
        from ..server.connections import raise_file_limit
        from ..server.run import serve
    updating = options.allow_runtime_lora_updating or allowed in ("1", "true")
    http = HttpConfig(
        host=options.host,
        port=options.port,
        api_keys=keys,
        allow_lora_updating=updating,
        max_sequences=options.max_queued_requests,
    )
    raise_file_limit(http.max_sequences)
    if options.replicas is None:
        serve(config, http)
        return
    _check.integer("--replicas", options.replicas, 1)
    with needing_extra("ray"):
        serve_replicas(config, http, options.replicas)
