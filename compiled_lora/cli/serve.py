"""`compiled-lora serve`: the OpenAI-compatible server."""

import argparse

from ..api.config import EngineConfig
from ..errors import ConfigError
from ..utils.checks import Checker
from ..utils.imports import needing_extra
from .flags import Subcommands, engine_settings, start_llm
from .http_flags import add_http_flags, check_for_replicas, http_config
from .serving_flags import add_serving_flags, serving_config

_check = Checker(ConfigError)


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Serve OpenAI's completions and chat routes, with vLLM's adapter routes."
    parser = commands.add_parser("serve", help=text, description=text)
    parser.set_defaults(run=run)
    parser.add_argument(
        "--replicas", type=int, metavar="N", help="Run so many engines on Ray Serve."
    )
    add_http_flags(parser)
    add_serving_flags(parser)


def run(options: argparse.Namespace) -> None:
    if EngineConfig.from_arguments(options.model, engine_settings(options)).torchrun_rank:
        start_llm(options)  # runs rank 0's steps, and ends the process
    config = serving_config(options)
    http = http_config(options)
    with needing_extra("serve"):
        from ..server.cluster import serve_replicas
        from ..server.connections import raise_file_limit
        from ..server.run import serve
    raise_file_limit(http.max_sequences)
    if options.replicas is None:
        serve(config, http)
        return
    _check.integer("--replicas", options.replicas, 1)
    check_for_replicas(http)
    with needing_extra("ray"):
        serve_replicas(config, http, options.replicas)
