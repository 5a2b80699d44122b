"""Watches a growing text for stop strings."""

from collections.abc import Sequence
from typing import NamedTuple


class StopMatch(NamedTuple):
    """A stop string that has been found."""

    offset: int
    """Where it starts in the answer's text."""
    stop: str


class StopStrings:
    """Keeps the longest end of a text that may still become a stop string, and nothing more."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._tail = ""
        self._offsets: list[int] = []
        """For each character of the tail, its place in the answer's text."""

    @property
    def held_from(self) -> int | None:
        """The offset from which the text may yet be cut, if any."""
        return self._offsets[0] if self._offsets else None

    def mentions(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def feed(self, text: str, offsets: Sequence[int]) -> StopMatch | None:
        """Take characters in, each with its offset. Returns the first stop that ends in them."""
        tail = self._tail + text
        self._offsets += offsets
        found = [
            StopMatch(self._offsets[start], stop)
            for stop in self._stops
            if (start := tail.find(stop, max(len(self._tail) - len(stop) + 1, 0))) >= 0
        ]
        start = min(_start_of_overlap(tail, stop) for stop in self._stops)
        self._tail = tail[start:]
        del self._offsets[:start]
        return min(found, default=None)

    def rewind(self, offset: int) -> None:
        """Forget the characters from this offset on, which have been taken back."""
        self._offsets = [each for each in self._offsets if each < offset]
        self._tail = self._tail[: len(self._offsets)]


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that is also a start of `stop`, but not all of it."""
    start = max(len(text) - len(stop), -1)
    while (start := text.find(stop[0], start + 1)) >= 0:
        if stop.startswith(text[start:]):
            return start
    return len(text)
