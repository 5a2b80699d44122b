"""A queue by priority, in which any item can be found, moved or removed at once."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class PriorityQueue(Generic[_T]):
    """The lowest number goes first, and among equals the one that was put in first."""

    def __init__(self) -> None:
        self._priority_of: dict[_T, int] = {}
        self._levels: dict[int, OrderedDict[_T, None]] = {}
        self._priorities: list[int] = []
        """The keys of `_levels`, in order."""

    def __len__(self) -> int:
        return len(self._priority_of)

    def __contains__(self, item: _T) -> bool:
        return item in self._priority_of

    def __iter__(self) -> Iterator[_T]:
        for priority in self._priorities:
            yield from self._levels[priority]

    @property
    def first_priority(self) -> int:
        return self._priorities[0]

    def put(self, item: _T, priority: int) -> None:
        """Place an item behind its equals, wherever it was."""
        self.discard(item)
        if priority not in self._levels:
            bisect.insort(self._priorities, priority)
            self._levels[priority] = OrderedDict()
        self._levels[priority][item] = None
        self._priority_of[item] = priority

    def discard(self, item: _T) -> None:
        if (priority := self._priority_of.pop(item, None)) is None:
            return
        del self._levels[priority][item]
        if not self._levels[priority]:
            del self._levels[priority]
            del self._priorities[bisect.bisect_left(self._priorities, priority)]
