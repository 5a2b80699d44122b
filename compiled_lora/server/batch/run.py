"""Feeds a batch's lines to an engine, and writes each result as it ends."""

import asyncio
import logging
from collections.abc import Iterator
from pathlib import Path

from ...errors import ConfigError
from ...utils.plural import counted
from ..backend import Backend
from ..config import ServingConfig
from ..engine_client import WaitingEngineClient
from ..messages import ApiError
from .answer import answer
from .lines import BatchRequest, Line, read_lines
from .progress import describe, show_progress
from .results import Results, open_results

logger = logging.getLogger(__name__)

_BATCHES_IN_FLIGHT = 4
"""So that the engine has lines at hand to fill its batch with, whichever adapters have room."""
_MIN_QUEUE = 4096
"""In answers. With the server's default, a line may ask for as many as a request may."""
_TRANSIENT_STATUSES = (403, 409)
"""A store has denied access, or an adapter is being written. Neither is the line's fault."""


def run_batch(config: ServingConfig, source: Path, output: Path, max_num_seqs: int) -> None:
    """Give each line of `source` a row in `output`. Raises ChildProcessError if some have none."""
    _check_files(source, output)
    with open_results(output, read_lines(source)) as results:
        logger.info(describe(results))
        if results.num_rows == results.num_lines:
            return
        num_workers = _BATCHES_IN_FLIGHT * max_num_seqs
        engine = WaitingEngineClient(config, max(_MIN_QUEUE, num_workers))

        async def run() -> None:
            engine.listen(on_death=lambda: logger.error("the engine has died"))
            lines = (line for line in read_lines(source) if not results.had_row(line))
            progress = asyncio.create_task(show_progress(results))
            await asyncio.gather(
                *(_work(engine, config, lines, results) for _ in range(num_workers))
            )
            progress.cancel()

        try:
            asyncio.run(run())
        finally:
            engine.stop()
    logger.log(logging.WARNING if results.num_errors else logging.INFO, describe(results))
    if (num_left := results.num_lines - results.num_rows) > 0:
        advice = "the log has the cause. Run the command again to finish"
        raise ChildProcessError(f"there is no row yet for {counted(num_left, 'line')}: {advice}")


def _check_files(source: Path, output: Path) -> None:
    for path in (source, output):
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a plain file, which a second run can read again")
    if next(read_lines(source), None) is None:
        raise ConfigError(f"{source} holds no requests")
    if output.exists() and output.samefile(source):
        raise ConfigError(f"the input and the output are one file, {source}")


async def _work(
    engine: Backend, config: ServingConfig, lines: Iterator[Line], results: Results
) -> None:
    """Answer one line after another. The workers share the lines."""
    while engine.is_alive and (line := next(lines, None)):
        custom_id = None  # until it is known to be this line's alone
        try:
            request = BatchRequest(line)
            results.claim(request.text("custom_id"), line.number)
            custom_id = request.text("custom_id")
            body = await answer(engine, config, request.text("url"), request.body(), line.row_id)
            results.add_answer(line, custom_id, body)
        except ApiError as error:
            if error.status < 500 and error.status not in _TRANSIENT_STATUSES:
                results.add_error(line, custom_id, error)
            elif engine.is_alive:
                logger.warning("line %d is left for another run: %s", line.number, error.message)
        except OSError:
            raise  # the output takes no more
        except Exception:
            logger.exception("line %d is left for another run", line.number)
        await asyncio.sleep(0)  # or a run of bad lines would hold up the answers that have ended
