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


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quote(key)} is given twice")
    return fields
