"""Finds room in a buffer: the device pool, or the file that adapters spill to."""

from collections.abc import Iterable


def first_fit(taken: Iterable[tuple[int, int]], size: int, capacity: int) -> int | None:
    """Where the first gap of `size` starts, among stretches given as (start, size)."""
    start = 0
    for begin, length in sorted(taken):
        if begin - start >= size:
            break
        start = begin + length
    return start if start + size <= capacity else None
