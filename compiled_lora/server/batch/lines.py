"""Reads the requests of a batch, one line at a time."""

import codecs
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import quote
from ...utils.strict_json import parse_json_line
from ..messages import ApiError
from ..protocols.body import MAX_BYTES_WITH_IMAGES

_FIELDS = {"custom_id", "method", "url", "body"}


class Line(NamedTuple):
    """A line of the input that is not blank."""

    number: int
    data: bytes
    """Without the space around it. Only its start, if it is too long."""
    is_too_long: bool

    @property
    def row_id(self) -> str:
        """The `id` of its row in the output, which ties the row to what the line says."""
        return f"batch_req_{self.number}_{hashlib.blake2b(self.data, digest_size=8).hexdigest()}"


class BatchRequest:
    """The object on a line. Each method raises ApiError for what is wrong with its part."""

    def __init__(self, line: Line) -> None:
        if line.is_too_long:
            raise ApiError(413, f"a line may have {MAX_BYTES_WITH_IMAGES:,} bytes")
        try:
            self._fields = parse_json_line(line.data)
        except ValueError as error:
            raise ApiError(400, str(error)) from None

    def text(self, name: str) -> str:
        value = self._fields.get(name)
        if not (isinstance(value, str) and value):
            found = f"not {quote(value)}" if name in self._fields else "and is missing"
            raise ApiError(400, f"{name} must be text, {found}", name)
        return value

    def body(self) -> bytes:
        """What would be posted to its `url`."""
        if unknown := self._fields.keys() - _FIELDS:
            raise ApiError(400, f"fields that are not supported: {quote(sorted(unknown))}")
        if (method := self.text("method")).upper() != "POST":
            raise ApiError(400, f"method must be 'POST', not {quote(method)}", "method")
        if not isinstance(body := self._fields.get("body"), dict):
            raise ApiError(400, "body must be an object", "body")
        try:
            return json.dumps(body).encode()
        except RecursionError:
            raise ApiError(400, "body is nested too deeply", "body") from None


def read_lines(path: Path) -> Iterator[Line]:
    """A file's lines, numbered as an editor does. No more than the limit of one is ever held."""
    # Latin-1 keeps the bytes as they are, for each line to fail alone, and finds any line ending.
    with path.open(encoding="latin-1") as file:
        parts = iter(functools.partial(file.readline, MAX_BYTES_WITH_IMAGES + 1), "")
        for number, start in enumerate(parts, 1):
            if is_too_long := len(start) > MAX_BYTES_WITH_IMAGES and not start.endswith("\n"):
                next((rest for rest in parts if rest.endswith("\n")), None)
            data = start.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
            if data or is_too_long:
                yield Line(number, data, is_too_long)
