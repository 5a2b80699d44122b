"""Sends the package's log to stderr, for the commands."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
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
