"""Pages of the KV cache, shared between requests that start alike."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Pages 1 to `count`. A released page keeps its contents until it is needed for others."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._touched = 0
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Published pages that nobody holds, least recently used first."""
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._proposed: set[int] = set()

    @property
    def available(self) -> int:
        return self._count - self._touched + len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self._count:
            page = self._touched = self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        self._proposed.discard(page)
        return page

    def claim_for_proposer(self, page: int) -> bool:
        """True for the first to ask, which must then have the proposer fill its own such page."""
        is_first = page not in self._proposed
        self._proposed.add(page)
        return is_first

    def publish(self, page: int, key: bytes) -> None:
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        # Last pages first: without the pages before it, a page is of no use.
        for page in reversed(list(pages)):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
