"""`rank_pattern` and `alpha_pattern`: a user's regular expressions, run within limits."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import regex

from ...errors import AdapterError, quote, shorten
from ...utils.regex_size import unrolled_length

MAX_PATTERN_LENGTH: Final = 2**21
"""Of all the patterns of one field, with their counted repeats written out."""
MAX_MATCH_SECONDS: Final = 1
MAX_TOTAL_SECONDS: Final = 60
"""For all the matches of one field."""
_PLAIN_NAME = re.compile(r"[\w.]+")


class SlowPatternError(Exception):
    """Patterns that would take too long to match."""


class Overrides:
    """Numbers for the modules whose names match patterns. It serves one reading of an adapter.

    Some configs have a pattern for each of thousands of modules, so plain names are looked up.
    """

    def __init__(self, field: str, numbers: Mapping[str, float]) -> None:
        """Raises AdapterError for a pattern that cannot be compiled."""
        if sum(map(unrolled_length, numbers)) > MAX_PATTERN_LENGTH:
            raise AdapterError(
                f"the patterns of {field}, with their repeats written out, "
                f"exceed {MAX_PATTERN_LENGTH:,} characters"
            )
        self._field = field
        self._numbers = list(numbers.values())
        self._expressions: list[tuple[int, regex.Pattern[str]]] = []
        """Each with its place in `_numbers`."""
        self._plain_names: dict[str, int] = {}
        self._dots_by_length: defaultdict[int, set[frozenset[int]]] = defaultdict(set)
        """Where the plain names have their dots, each of which matches any character."""
        for place, pattern in enumerate(numbers):
            if _PLAIN_NAME.fullmatch(pattern):
                self._plain_names[pattern] = place
                dots = frozenset(at for at, character in enumerate(pattern) if character == ".")
                self._dots_by_length[len(pattern)].add(dots)
            else:
                self._expressions.append((place, _compile(field, pattern)))
        self._seconds_left: float = MAX_TOTAL_SECONDS

    def get(self, names: Sequence[str], default: float) -> float:
        """The number of the first pattern that matches one of a module's names."""
        if not self._numbers:
            return default
        deadline = time.thread_time() + self._seconds_left
        try:
            if self._seconds_left < 0:
                raise TimeoutError
            place = self._place_of_first_match(names, deadline)
        except TimeoutError:
            raise SlowPatternError(f"{self._field} takes too long on {names[0]}") from None
        finally:
            self._seconds_left = deadline - time.thread_time()
        return self._numbers[place] if place < len(self._numbers) else default

    def _place_of_first_match(self, names: Sequence[str], deadline: float) -> int:
        """Past the end of `_numbers`, if nothing matches."""
        first = min(self._plain_matches(names), default=len(self._numbers))
        for place, pattern in self._expressions:
            if place > first:
                break
            if time.thread_time() > deadline:
                raise TimeoutError
            if any(pattern.match(name, timeout=MAX_MATCH_SECONDS) for name in names):
                return place
        return first

    def _plain_matches(self, names: Sequence[str]) -> Iterator[int]:
        for ending in endings_of(names) if self._plain_names else ():
            for dots in self._dots_by_length.get(len(ending), ()):
                blurred = "".join("." if at in dots else own for at, own in enumerate(ending))
                if blurred in self._plain_names:
                    yield self._plain_names[blurred]


def endings_of(names: Sequence[str]) -> Iterator[str]:
    """Each name's whole trailing parts."""
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[first:]) for first in range(len(parts)))


def _compile(field: str, pattern: str) -> "regex.Pattern[str]":
    """By PEFT's rule, a pattern matches whole trailing parts of a name."""
    try:
        return regex.compile(rf"(.*\.)?({pattern})$", cache_pattern=False)
    except Exception as error:  # the compiler lets its own KeyErrors and the like out
        cause = shorten(str(error))
        raise AdapterError(f"{field} holds the invalid pattern {quote(pattern)}: {cause}") from None
