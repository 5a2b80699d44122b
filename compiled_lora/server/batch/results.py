"""The output of a batch, which is also the only record of the lines that are done."""

import contextlib
import fcntl
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ...errors import ConfigError, quote
from ..messages import ApiError
from ..protocols.writer import openai_error
from .lines import Line

_ROW_START = b'{"id": "batch_req_'
_TABLES = """
    CREATE TABLE rows (line INTEGER PRIMARY KEY, id TEXT NOT NULL);
    CREATE TABLE custom_ids (custom_id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
"""


class Results:
    """Appends a row for each line, and knows which lines had theirs before this run.

    It keeps that, and the `custom_id`s, in a temporary database, so that they take no memory.
    """

    def __init__(self, file: BinaryIO, index: sqlite3.Connection) -> None:
        self._file = file
        self._index = index
        self.num_lines = 0
        self.num_rows = 0
        self.num_errors = 0

    def resume(self, lines: Iterable[Line]) -> None:
        """Take in the rows of earlier runs. The file changes only if all belong to these lines."""
        self._index.executescript(_TABLES)
        self._file.seek(0)
        last_row = torn = b""
        for number, row in enumerate(self._file, 1):
            if not row.strip() or self._index_row(row):
                last_row = row
            elif row.endswith(b"\n") or not _ROW_START.startswith(row[: len(_ROW_START)]):
                raise self._refusal(f"its line {number} is not a row of run-batch, or repeats one")
            else:
                torn = row
        self._check_rows_belong_to(lines)
        if torn:
            self._file.truncate(self._file.tell() - len(torn))
        elif last_row and not last_row.endswith(b"\n"):
            self._file.write(b"\n")

    def had_row(self, line: Line) -> bool:
        return self._earlier_id(line) is not None

    def claim(self, custom_id: str, line_number: int) -> None:
        """Give a `custom_id` to a line. Raises ApiError if another has it."""
        key = ascii(custom_id)  # SQLite takes no lone surrogate
        found = self._index.execute("SELECT line FROM custom_ids WHERE custom_id = ?", [key])
        if owner := found.fetchone():
            message = f"line {owner[0]} has the custom_id {quote(custom_id)} already"
            raise ApiError(400, message, "custom_id")
        self._index.execute("INSERT INTO custom_ids VALUES (?, ?)", [key, line_number])

    def add_answer(self, line: Line, custom_id: str, body: bytes) -> None:
        self._add(line, custom_id, 200, json.loads(body), None)

    def add_error(self, line: Line, custom_id: str | None, error: ApiError) -> None:
        message = f"line {line.number}: {error.message}"
        summary = {"code": error.status, "message": message, "param": error.param}
        self._add(line, custom_id, error.status, openai_error(error), summary)
        self.num_errors += 1

    def _add(
        self, line: Line, custom_id: str | None, status: int, body: object, error: object
    ) -> None:
        row_id = line.row_id
        row = {
            "id": row_id,
            "custom_id": custom_id,
            "line": line.number,
            "response": {"status_code": status, "request_id": row_id, "body": body},
            "error": error,
        }
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self.num_rows += 1

    def _index_row(self, data: bytes) -> bool:
        """Returns whether it is a whole row, and the first of its line."""
        try:
            match json.loads(data):
                case {"id": str(row_id), "line": int(number), "custom_id": owned, "error": error}:
                    self._index.execute("INSERT INTO rows VALUES (?, ?)", [number, row_id])
                    if isinstance(owned, str):
                        self.claim(owned, number)
                    self.num_rows += 1
                    self.num_errors += error is not None
                    return True
        except (ValueError, RecursionError, OverflowError, sqlite3.IntegrityError, ApiError):
            pass
        return False

    def _check_rows_belong_to(self, lines: Iterable[Line]) -> None:
        num_found = 0
        for line in lines:
            self.num_lines += 1
            if (row_id := self._earlier_id(line)) is None:
                continue
            if row_id != line.row_id:
                raise self._refusal(
                    f'its row with "line": {line.number} answers another request than the input '
                    "has there. If you have changed that line, delete its row"
                )
            num_found += 1
        if num_found < self.num_rows:
            raise self._refusal("it has rows for lines that the input lacks")

    def _earlier_id(self, line: Line) -> str | None:
        found = self._index.execute("SELECT id FROM rows WHERE line = ?", [line.number]).fetchone()
        return found[0] if found else None

    def _refusal(self, cause: str) -> ConfigError:
        advice = "To start afresh, name another output"
        return ConfigError(f"cannot resume {self._file.name}: {cause}. {advice}")


@contextlib.contextmanager
def open_results(path: Path, lines: Iterable[Line]) -> Iterator[Results]:
    """The output for these lines, new or as earlier runs left it. No other run can then open it."""
    with path.open("a+b") as file, contextlib.closing(sqlite3.connect("")) as index:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run-batch is writing to {path}") from None
        results = Results(file, index)
        results.resume(lines)
        yield results
        file.flush()
        os.fsync(file.fileno())
