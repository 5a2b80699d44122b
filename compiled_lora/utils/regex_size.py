"""Tells what a user's regular expression would cost to compile, without compiling it."""

import math
import re

_REPEAT = re.compile(r"\{([^{},]*)")


def unrolled_length(pattern: str) -> int:
    """At least what `regex` makes of a pattern, in which `a{1000}` is a thousand nodes."""
    counts = (re.sub(r"\D", "", text).lstrip("0")[:9] for text in _REPEAT.findall(pattern))
    doublings = sum(math.log2(max(int(count), 1)) for count in counts if count)
    return math.ceil(len(pattern) * 2 ** min(doublings, 64))
