"""Gives sequences their pages and state slots, and finds the prefixes that are there already.

It deals in numbers and needs no torch. `layout` says what a page and a group are. A draft model's
layers go by the first group's page numbers, and by the same slot numbers.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .page_pool import PagePool
from .page_table import Copy, Fork, PageTable
from .states import StateSlots


class Paging(NamedTuple):
    """How many pages a sequence's tokens take."""

    page_size: int
    windows: Sequence[int] = (0,)
    """For each group, the window behind which it frees pages, or 0."""
    max_chunk_tokens: int = 0
    """A group with a window holds a chunk's pages besides."""

    def pages_needed(self, num_tokens: int) -> int:
        """The most that a sequence holds at once, on its way to so many tokens."""
        in_chunk = self.pages_for(self.max_chunk_tokens) + 1
        total = self.pages_for(num_tokens)
        return sum(
            min(total, self.pages_for(window - 1) + in_chunk) if window else total
            for window in self.windows
        )

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def first_page_seen(self, group: int, position: int) -> int:
        """The index of the oldest page that a group reads, for the token at a position."""
        window = self.windows[group]
        return max(position - window + 1, 0) // self.page_size if window else 0


class KVCacheManager:
    """Fills and frees page tables. The scheduler asks it in tokens, and it answers in pages."""

    def __init__(
        self,
        num_pages: int,
        paging: Paging,
        num_state_slots: int = 0,
        *,
        enable_prefix_caching: bool,
    ) -> None:
        self._num_pages = num_pages
        self._num_state_slots = num_state_slots
        self._paging = paging
        self._page_size = paging.page_size
        self._num_groups = len(paging.windows)
        self._enable_prefix_caching = enable_prefix_caching
        self.clear()

    def clear(self) -> None:
        """Empty the prefix cache. No table may hold a page."""
        self._page_pool = PagePool(self._num_pages)
        self._claimed_for_draft: set[int] = set()
        self._states: StateSlots | None = None
        if self._num_state_slots:
            self._states = StateSlots(
                self._num_state_slots, self._page_size, takes_snapshots=self._enable_prefix_caching
            )

    @property
    def usage(self) -> float:
        """The fraction of the pages that sequences hold, or of the state slots if that is more."""
        pools = [self._page_pool, *([self._states.pool] if self._states else [])]
        return max(1 - pool.num_available / pool.num_pages for pool in pools)

    def admit(
        self, table: PageTable, num_tokens: int, max_cached_tokens: int, num_forks: int = 0
    ) -> int | None:
        """Start an empty table from its cached prefix, and return that prefix's length.

        Returns None, and changes nothing, unless all `num_tokens` will then fit, and the pages of
        so many forks. So it does too if another sequence is about to make the prefix longer.
        """
        cached, lengths = self._find_pages(table, max_cached_tokens)
        length = longest = max(lengths)
        if states := self._states:
            length = next(n for n in reversed(lengths) if not n or states.has_snapshot(table, n))
            if any(states.expects_snapshot(table, n) for n in lengths if n > length):
                return None
        prefix = self._still_seen(cached, length)
        held = list(filter(None, prefix))
        num_missing = (
            self._paging.pages_needed(num_tokens) - len(held) + num_forks * self._num_groups
        )
        if num_missing > self._page_pool.num_available - self._page_pool.count_evictable(held):
            return None
        if states and not states.admit(table, length * self._page_size):
            return None
        self._page_pool.acquire(held)
        table.pages.extend(prefix)
        table.num_published = length
        table.branch_position = longest * self._page_size
        return length * self._page_size

    def fork(self, parent: PageTable, table: PageTable) -> Fork | None:
        """Start an empty table from the same prompt as another, whose last chunk is committed.

        It shares the full pages, and takes its own for the next token. Returns None, and changes
        nothing, if there is no room.
        """
        states = self._states
        has_slot = states is None or states.pool.num_available > 0
        if self._page_pool.num_available < self._num_groups or not has_slot:
            return None
        length = parent.num_prompt_tokens
        num_shared = length // self._page_size * self._num_groups
        table.pages.extend(parent.pages[:num_shared])
        self._page_pool.acquire(filter(None, table.pages))
        table.num_published = parent.num_published
        self.allocate_slots(table, length, length + 1)
        pages = list(map(Copy, parent.pages[num_shared:], table.pages[num_shared:]))
        return Fork(pages, [states.fork(parent, table, length)] if states else [])

    def allocate_slots(self, table: PageTable, start: int, end: int) -> bool:
        """Make the table hold what a chunk from `start` to `end` needs. False if it cannot."""
        num_missing = self._paging.pages_for(end) * self._num_groups - len(table.pages)
        if num_missing <= 0:
            return True
        self._free_behind_windows(table, start)
        if num_missing > self._page_pool.num_available:
            return False
        for _ in range(num_missing):
            page = self._page_pool.allocate()
            self._claimed_for_draft.discard(page)
            table.pages.append(page)
        return True

    def commit(self, table: PageTable, start: int, end: int, num_known_tokens: int) -> None:
        """Note that a chunk will run: publish the pages that it fills, and choose its state slots.

        Others may use a page in the very step that fills it: each layer writes before it attends.
        One that ends in a placeholder waits until that token is known.
        """
        num_full = min(end, num_known_tokens) // self._page_size
        while self._enable_prefix_caching and table.num_published < num_full:
            index = table.num_published
            page_hash = table.page_hash(index, self._page_size)
            for group in range(self._num_groups):
                if page := table.pages[index * self._num_groups + group]:
                    self._page_pool.publish(page, (page_hash, group))
            table.num_published += 1
        if self._states:
            self._states.advance(table, start, end, num_known_tokens)

    def unpublish(self, table: PageTable) -> None:
        """Take an ending table's contents out of the prefix cache, since they may be wrong."""
        for index, group in itertools.product(range(table.num_published), range(self._num_groups)):
            self._page_pool.forget((table.page_hash(index, self._page_size), group))
        if self._states:
            self._states.unpublish(table)
        table.num_published = 0

    def free(self, table: PageTable) -> None:
        self._page_pool.release(list(filter(None, table.pages)))
        del table.pages[:]
        if self._states:
            self._states.free(table)

    def reserve_drafts(
        self, table: PageTable, num_tokens: int, wanted: int, *, proposer_has_state: bool
    ) -> int:
        """Make room for drafts after a committed decode, out of what is free. Returns how many."""
        num_pages = (len(table.pages) + self._page_pool.num_available) // self._num_groups
        num_drafts = min(wanted, num_pages * self._page_size - num_tokens)
        needs_slot = proposer_has_state and not table.proposer_slot
        if self._states:
            num_drafts = min(num_drafts, self._states.pool.num_available - needs_slot)
        if num_drafts <= 0:
            return 0
        self.allocate_slots(table, num_tokens - 1, num_tokens + num_drafts)
        if self._states:
            self._states.reserve_drafts(table, num_tokens, num_drafts)
            if needs_slot:
                table.proposer_slot = self._states.pool.allocate()
        return num_drafts

    def draft_pages(self, table: PageTable) -> Sequence[int]:
        """The pages that a draft model's layers use."""
        return table.pages[:: self._num_groups]

    def claim_for_draft(self, table: PageTable, start: int, end: int) -> int:
        """Undertake to fill the draft model's layers in the pages from `start` to `end`.

        Returns the position to start from, which is later if others have filled a shared prefix.
        """
        for index in range(start // self._page_size, end // self._page_size):
            page = table.pages[index * self._num_groups]
            if page not in self._claimed_for_draft:
                self._claimed_for_draft.add(page)
            elif index == start // self._page_size:
                start = (index + 1) * self._page_size
        return start

    def _find_pages(self, table: PageTable, max_tokens: int) -> tuple[list[int], list[int]]:
        """A table's pages that are cached, with 0 for the rest, and the prefixes that they serve.

        The prefixes' lengths are in pages, and rise from 0.
        """
        cached: list[int] = []
        lengths = [0]
        gap_seen_until = 0
        for index in range(max_tokens // self._page_size if self._enable_prefix_caching else 0):
            page_hash = table.page_hash(index, self._page_size)
            for group, window in enumerate(self._paging.windows):
                cached.append(self._page_pool.find((page_hash, group)) or 0)
                if not cached[-1]:
                    if not window:
                        return cached, lengths
                    gap_seen_until = max(gap_seen_until, index + self._paging.pages_for(window - 1))
            if index >= gap_seen_until:
                lengths.append(index + 1)
        return cached, lengths

    def _still_seen(self, cached: list[int], num_pages: int) -> list[int]:
        """The first of these pages, with 0 for those that the next token is too far from."""
        prefix = cached[: num_pages * self._num_groups]
        for group in range(self._num_groups):
            num_behind = self._paging.first_page_seen(group, num_pages * self._page_size)
            prefix[group : num_behind * self._num_groups : self._num_groups] = [0] * num_behind
        return prefix

    def _free_behind_windows(self, table: PageTable, position: int) -> None:
        """Those that were published stay in the prefix cache, until their room is needed."""
        for group in range(self._num_groups):
            cell = (self._paging.first_page_seen(group, position) - 1) * self._num_groups + group
            passed = []
            while cell >= 0 and table.pages[cell]:
                passed.append(table.pages[cell])
                table.pages[cell] = 0
                cell -= self._num_groups
            self._page_pool.release(passed)
