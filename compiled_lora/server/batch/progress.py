"""Shows how far a batch has come: by a bar on a terminal, and otherwise by lines in the log."""

import asyncio
import logging
import sys
import time
from typing import NoReturn

from tqdm import tqdm

from .results import Results

logger = logging.getLogger(__name__)

_BAR_SECONDS = 0.2
_LOG_SECONDS = 10


async def show_progress(results: Results) -> NoReturn:
    """Run until it is cancelled."""
    if sys.stderr.isatty():
        with tqdm(total=results.num_lines, initial=results.num_rows, unit="line") as bar:
            try:
                while True:
                    await asyncio.sleep(_BAR_SECONDS)
                    bar.update(results.num_rows - bar.n)
            finally:
                bar.update(results.num_rows - bar.n)
    start = time.monotonic()
    num_at_start = results.num_rows
    while True:
        await asyncio.sleep(_LOG_SECONDS)
        rate = (results.num_rows - num_at_start) / (time.monotonic() - start)
        left = tqdm.format_interval((results.num_lines - results.num_rows) / rate) if rate else "?"
        logger.info("%s; %.1f lines/s, %s left", describe(results), rate, left)


def describe(results: Results) -> str:
    done = f"{results.num_rows:,} of {results.num_lines:,} lines are done"
    return f"{done}, {results.num_errors:,} with an error"
