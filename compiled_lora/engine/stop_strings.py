"""Watches a growing text for stop strings."""

import bisect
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
        self._stops = sorted(stops)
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
        # Each character is passed over only once, however many stops there are.
        start = next(each for each in range(len(tail) + 1) if self._starts_a_stop(tail[each:]))
        self._tail = tail[start:]
        del self._offsets[:start]
        return min(found, default=None)

    def rewind(self, offset: int) -> None:
        """Forget the characters from this offset on, which have been taken back."""
        self._offsets = [each for each in self._offsets if each < offset]
        self._tail = self._tail[: len(self._offsets)]

    def _starts_a_stop(self, text: str) -> bool:
        """Whether a stop string starts with this text, and goes on."""
        index = bisect.bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
