"""The `compiled-lora` command. torch is imported only once a command runs."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..errors import RankError, UserError
from ..utils.logs import logging_to_stderr
from ..version import __version__
from . import bench, cache, dump, generate, run_batch, serve, verify, warmup
from .parser import Parser

_COMMANDS = (generate, serve, run_batch, bench, verify, warmup, cache, dump)


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command and flag."""
    parser = Parser(
        prog="compiled-lora", description="Serve many LoRA adapters on one language model."
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. The user's mistake ends it with one line, and a fault with a traceback."""
    try:
        options = build_parser().parse_args(arguments)
        with logging_to_stderr():
            options.run(options)
    except BrokenPipeError:
        # The reader has gone, as `head` does; Python would complain again while exiting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, RankError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
