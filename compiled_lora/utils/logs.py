"""Sends the log to stderr: plain lines for a command, timestamped ones for a service."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import Final

MAX_WAITING_LINES: Final = 10_000

_PACKAGE = "compiled_lora"
_LIBRARIES = ("huggingface_hub", "transformers")
"""Each gives itself a handler, with a format of its own, when it is imported."""
_STDERR = 2
_FLUSH_SECONDS = 2


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show our log in the block. A program that calls `main` gets its logging back as it was."""
    logger = logging.getLogger(_PACKAGE)
    handler = _PlainHandler()
    level = logger.level
    if not logger.handlers:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        if service := _service_handler():
            logging.root.removeHandler(service)
            service.flush()


def log_as_service(level: int) -> None:
    """From now on, give each line of this process its time and level, and never wait for stderr.

    Call it again to take in the libraries that have been imported since.
    """
    if _service_handler() is None:
        logging.root.addHandler(_BackgroundHandler())
    logging.captureWarnings(True)
    logger = logging.getLogger(_PACKAGE)
    logger.setLevel(level)
    logger.handlers = [each for each in logger.handlers if not isinstance(each, _PlainHandler)]
    for library in map(logging.getLogger, _LIBRARIES):
        library.handlers = []
        library.propagate = True


def hide_progress_bars_from_files() -> None:
    """Unless stderr is a terminal, have the libraries of child processes draw no bars."""
    if not os.isatty(_STDERR):
        for name in ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS"):  # transformers follows it
            os.environ.setdefault(name, "1")


class _PlainHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """A command's handler, which makes way for a service's."""


class _LineFormatter(logging.Formatter):
    """Lets no text pass for a line of the log, or reach a terminal as a control character."""

    default_msec_format = "%s.%03d"

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(_escaped, super().format(record).rstrip().split("\n")))


class _BackgroundHandler(logging.Handler):
    """Writes on a thread of its own. While stderr takes nothing, it drops lines and counts them."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_LineFormatter())
        self._waiting: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        """Lines, and events to set once all before them have been written."""
        self._num_dropped = 0
        self._line_start = "\r\x1b[K" if os.isatty(_STDERR) else ""  # wipes a progress bar
        threading.Thread(target=self._write, name="compiled_lora-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() >= MAX_WAITING_LINES:
            self._num_dropped += 1
            return
        try:
            self._confess_drops()
            # Formatted here, since a waiting traceback would keep a step's tensors alive.
            self._waiting.put(self.format(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._confess_drops()
        self._waiting.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def _confess_drops(self) -> None:
        if self._num_dropped:
            text = f"{self._num_dropped:,} lines were dropped, since stderr was not being read"
            self._num_dropped = 0
            notice = logging.makeLogRecord({"levelname": "WARNING", "msg": text})
            self._waiting.put(self.format(notice))

    def _write(self) -> None:
        while True:
            if isinstance(line := self._waiting.get(), threading.Event):
                line.set()
                continue
            # Not by sys.stderr: Python cannot exit while a blocked thread holds that one's lock.
            with contextlib.suppress(OSError):
                os.write(_STDERR, f"{self._line_start}{line}\n".encode())


def _service_handler() -> _BackgroundHandler | None:
    return next((h for h in logging.root.handlers if isinstance(h, _BackgroundHandler)), None)


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
