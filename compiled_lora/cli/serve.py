"""`compiled-lora serve`: the OpenAI-compatible server."""

import argparse

from ..errors import ConfigError
from ..utils.checks import Checker
from ..utils.imports import needing_extra
from .flags import Subcommands
from .http_flags import add_http_flags, check_for_replicas, http_config
from .serving_flags import add_serving_flags, start_serving

_check = Checker(ConfigError)


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Serve OpenAI's and Anthropic's routes, with vLLM's for adapters and tokens."
    parser = commands.add_parser("serve", help=text, description=text)
    parser.set_defaults(run=run)
    parser.add_argument(
        "--replicas", type=int, metavar="N", help="Run so many engines on Ray Serve."
    )
    add_http_flags(parser)
    add_serving_flags(parser)


def run(options: argparse.Namespace) -> None:
    config = start_serving(options)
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
