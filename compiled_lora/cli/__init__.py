"""The `compiled-lora` command. torch is imported only once a command runs."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from ..errors import RankError
from . import bench, cache, dump, generate, serve, verify, warmup

_COMMANDS = (generate, serve, bench, verify, warmup, cache, dump)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compiled-lora", description="Serve many LoRA adapters on one language model."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    logger = logging.getLogger("compiled_lora")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        options.run(options)
    except BrokenPipeError:
        # The reader has gone, as `head` does; Python would complain again while exiting.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (RankError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
