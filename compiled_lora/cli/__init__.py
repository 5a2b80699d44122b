"""The `compiled-lora` command. torch is imported only once a command runs."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from ..errors import RankError, UserError
from . import bench, cache, dump, generate, serve, verify, warmup

_COMMANDS = (generate, serve, bench, verify, warmup, cache, dump)


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command and flag."""
    parser = argparse.ArgumentParser(
        prog="compiled-lora", description="Serve many LoRA adapters on one language model."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(commands)
    return parser


@contextlib.contextmanager
def _logging_progress() -> Iterator[None]:
    """Show our log in the block. A program that calls `main` gets its logging back as it was."""
    logger = logging.getLogger("compiled_lora")
    handler = logging.StreamHandler()
    level = logger.level
    if not logger.handlers:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. The user's mistake ends it with one line, and a fault with a traceback."""
    options = build_parser().parse_args(arguments)
    try:
        with _logging_progress():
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
