"""`rank_pattern` and `alpha_pattern`: a user's regular expressions, run within limits."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Final

import regex

from ...errors import AdapterError, quote, shorten

MAX_PATTERN_LENGTH: Final = 2**21
"""Of all the patterns of one field, with their counted repeats written out."""
MAX_MATCH_SECONDS: Final = 1
MAX_TOTAL_SECONDS: Final = 60
"""For all the matches of one field."""
_REPEAT = re.compile(r"\{([^{},]*)")


class SlowPatternError(Exception):
    """Patterns that would take too long to match."""


class Overrides:
    """Numbers for the modules whose names match patterns. It serves one reading of an adapter."""

    def __init__(self, field: str, numbers: Mapping[str, float]) -> None:
        """Raises AdapterError for a pattern that cannot be compiled."""
        if sum(map(_unrolled_length, numbers)) > MAX_PATTERN_LENGTH:
            raise AdapterError(
                f"the patterns of {field}, with their repeats written out, "
                f"exceed {MAX_PATTERN_LENGTH:,} characters"
            )
        self._field = field
        self._numbers = [(_compile(field, pattern), value) for pattern, value in numbers.items()]
        self._seconds_left: float = MAX_TOTAL_SECONDS

    def get(self, names: Sequence[str], default: float) -> float:
        """The number of the first pattern that matches one of a module's names."""
        started = time.thread_time()
        try:
            for pattern, value in self._numbers:
                if time.thread_time() - started > self._seconds_left:
                    raise TimeoutError
                if any(pattern.match(name, timeout=MAX_MATCH_SECONDS) for name in names):
                    return value
        except TimeoutError:
            raise SlowPatternError(f"{self._field} takes too long on {names[0]}") from None
        finally:
            self._seconds_left -= time.thread_time() - started
        return default


def _compile(field: str, pattern: str) -> "regex.Pattern[str]":
    """By PEFT's rule, a pattern matches whole trailing parts of a name."""
    try:
        return regex.compile(rf"(.*\.)?({pattern})$", cache_pattern=False)
    except Exception as error:  # the compiler lets its own KeyErrors and the like out
        cause = shorten(str(error))
        raise AdapterError(f"{field} holds the invalid pattern {quote(pattern)}: {cause}") from None


def _unrolled_length(pattern: str) -> int:
    """At least what `regex` makes of a pattern, in which `a{1000}` is a thousand nodes."""
    counts = (re.sub(r"\D", "", text).lstrip("0")[:9] for text in _REPEAT.findall(pattern))
    doublings = sum(math.log2(max(int(count), 1)) for count in counts if count)
    return math.ceil(len(pattern) * 2 ** min(doublings, 64))
