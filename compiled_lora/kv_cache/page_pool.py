"""Numbers of pages, or of state slots: which are held, which free, and which hold a prefix."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class PagePool:
    """Hands out pages 1 to `num_pages`, and counts the references to each.

    A page that was published under its contents' hash keeps those contents once it is released,
    until it is needed for others.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_ever_used = 0
        self._references: dict[int, int] = {}
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Published pages that nobody holds, least recently used first."""
        self._page_by_hash: dict[Hashable, int] = {}
        self._hash_by_page: dict[int, Hashable] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - self._num_ever_used + len(self._free) + len(self._evictable)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._num_ever_used < self.num_pages:
            self._num_ever_used += 1
            page = self._num_ever_used
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._references[page] = 1
        return page

    def publish(self, page: int, page_hash: Hashable) -> None:
        """Let `find` give this page, unless another has the same contents."""
        if self._page_by_hash.setdefault(page_hash, page) == page:
            self._hash_by_page[page] = page_hash

    def forget(self, page_hash: Hashable) -> None:
        """Keep `find` from giving these contents, if it would."""
        if page := self._page_by_hash.pop(page_hash, None):
            del self._hash_by_page[page]
            if page in self._evictable:
                del self._evictable[page]
                self._free.append(page)

    def find(self, page_hash: Hashable) -> int | None:
        return self._page_by_hash.get(page_hash)

    def count_evictable(self, pages: Iterable[int]) -> int:
        return sum(page in self._evictable for page in pages)

    def acquire(self, pages: Iterable[int]) -> None:
        """Take a reference to pages that `find` gave."""
        for page in pages:
            self._evictable.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        # Last pages first: without the pages before it, a page is of no use.
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                if page in self._hash_by_page:
                    self._evictable[page] = None
                else:
                    self._free.append(page)
