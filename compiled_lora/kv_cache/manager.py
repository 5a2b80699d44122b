"""Gives sequences their pages of the KV cache, and finds the prefixes that are there already.

It deals in page numbers and needs no torch. A number stands for that page in every layer group,
those of a draft model included.
"""

import hashlib
from array import array

from .page_pool import PagePool


class PageTable:
    """One sequence's pages, in order, and what identifies their contents."""

    def __init__(self, token_ids: "array[int]", salt: bytes = b"", salted_from: int = 0) -> None:
        """`salt` is all but the tokens that decides the contents, from position `salted_from`."""
        self.pages = array("i")
        self.num_published = 0
        """Pages that the prefix cache has been offered."""
        self._token_ids = token_ids  # the sequence's own, which grow
        self._salt = salt
        self._salted_from = salted_from
        self._hashes: list[bytes] = []

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Identifies a full page by its tokens, its salt and every page before it."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * page_size
            parent = self._hashes[-1] if self._hashes else bytes(32)
            tokens = self._token_ids[start : start + page_size].tobytes()
            salt = self._salt if start + page_size > self._salted_from else b""
            self._hashes.append(hashlib.sha256(parent + tokens + salt).digest())
        return self._hashes[index]


class KVCacheManager:
    """Fills and frees page tables. The scheduler asks it in tokens, and it answers in pages."""

    def __init__(self, num_pages: int, page_size: int, *, enable_prefix_caching: bool) -> None:
        self._page_pool = PagePool(num_pages)
        self._page_size = page_size
        self._enable_prefix_caching = enable_prefix_caching
        self._claimed_for_draft: set[int] = set()

    @property
    def usage(self) -> float:
        """The fraction of the pages that sequences hold."""
        return 1 - self._page_pool.num_available / self._page_pool.num_pages

    def admit(self, table: PageTable, num_tokens: int, max_cached_tokens: int) -> int | None:
        """Start an empty table from its cached prefix, and return that prefix's length.

        Returns None, and changes nothing, unless all `num_tokens` will then fit.
        """
        prefix = self._find_prefix(table, max_cached_tokens)
        num_missing = -(-num_tokens // self._page_size) - len(prefix)
        if num_missing > self._page_pool.num_available - self._page_pool.count_evictable(prefix):
            return None
        self._page_pool.acquire(prefix)
        table.pages.extend(prefix)
        table.num_published = len(prefix)
        return len(prefix) * self._page_size

    def max_tokens(self, table: PageTable) -> int:
        """The most tokens that this table could hold without taking another's pages."""
        return (len(table.pages) + self._page_pool.num_available) * self._page_size

    def allocate_slots(self, table: PageTable, num_tokens: int) -> bool:
        """Make the table hold so many tokens. Returns False, and changes nothing, if it cannot."""
        if len(table.pages) * self._page_size >= num_tokens:
            return True
        if num_tokens > self.max_tokens(table):
            return False
        while len(table.pages) * self._page_size < num_tokens:
            page = self._page_pool.allocate()
            self._claimed_for_draft.discard(page)
            table.pages.append(page)
        return True

    def publish(self, table: PageTable, num_tokens: int) -> None:
        """Offer the prefix cache the pages that these first tokens fill.

        Others may use a page in the very step that fills it: each layer writes before it attends.
        """
        while self._enable_prefix_caching and table.num_published < num_tokens // self._page_size:
            index = table.num_published
            self._page_pool.publish(table.pages[index], table.page_hash(index, self._page_size))
            table.num_published += 1

    def unpublish(self, table: PageTable) -> None:
        """Take a table's pages out of the prefix cache, since their contents may be wrong."""
        for page in table.pages:
            self._page_pool.unpublish(page)

    def clear(self) -> None:
        """Empty the prefix cache. No table may hold a page."""
        self._page_pool = PagePool(self._page_pool.num_pages)
        self._claimed_for_draft.clear()

    def free(self, table: PageTable) -> None:
        self._page_pool.release(table.pages)
        del table.pages[:]

    def claim_for_draft(self, table: PageTable, start: int, end: int) -> int:
        """Undertake to fill the draft model's layers in the pages from `start` to `end`.

        Returns the position to start from, which is later if others have filled a shared prefix.
        """
        for index in range(start // self._page_size, end // self._page_size):
            if table.pages[index] not in self._claimed_for_draft:
                self._claimed_for_draft.add(table.pages[index])
            elif index == start // self._page_size:
                start = (index + 1) * self._page_size
        return start

    def _find_prefix(self, table: PageTable, max_tokens: int) -> list[int]:
        prefix: list[int] = []
        if self._enable_prefix_caching:
            for index in range(max_tokens // self._page_size):
                page = self._page_pool.find(table.page_hash(index, self._page_size))
                if page is None:
                    break
                prefix.append(page)
        return prefix
