"""Parses JSON that a person or a damaged disk may have written."""

import collections
import json

from ..errors import quote


def parse_json(text: str | bytes) -> object:
    """Like `json.loads`, but every fault is a ValueError, and so is a key that is given twice."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse_json_line(line: bytes) -> dict[str, object]:
    """The object on a line of a JSON Lines file. Raises ValueError for anything else."""
    try:
        fields = parse_json(line.decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"save the file as UTF-8: {error}") from None
    except json.JSONDecodeError as error:
        message = f"expected one JSON object a line (column {error.colno}: {error.msg})"
        raise ValueError(message) from None
    if not isinstance(fields, dict):
        raise ValueError(f"expected one JSON object a line, not {type(fields).__name__}")
    return fields


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quote(key)} is given twice")
    return fields
