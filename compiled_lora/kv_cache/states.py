"""Gives sequences the slots for their recurrent state, and keeps snapshots of it for reuse.

A state cannot be rewound, so a prefix can be resumed only where a snapshot was taken: at the end of
a page, under that page's hash. A snapshot is a slot that its sequence has moved on from. It is
published a step after it is planned, so no step reads a slot that it writes for another sequence.
"""

from .page_pool import PagePool
from .page_table import Copy, PageTable


class StateSlots:
    """Hands out slots 1 to `num_slots`. A running sequence always has one, and borrows more."""

    def __init__(self, num_slots: int, page_size: int, *, takes_snapshots: bool) -> None:
        self.pool = PagePool(num_slots)
        self._page_size = page_size
        self._takes_snapshots = takes_snapshots
        self._promised: dict[PageTable, list[bytes]] = {}
        """The snapshots that are planned, and not yet published."""

    def has_snapshot(self, table: PageTable, num_pages: int) -> bool:
        return self.pool.find(self._hash(table, num_pages * self._page_size)) is not None

    def expects_snapshot(self, table: PageTable, num_pages: int) -> bool:
        """Whether another sequence is about to publish the state after so many pages."""
        wanted = self._hash(table, num_pages * self._page_size)
        return any(wanted in hashes for hashes in self._promised.values())

    def admit(self, table: PageTable, position: int) -> bool:
        """Start a table from the snapshot at a position, or from 0. False if no slot is left."""
        snapshot = self.pool.find(self._hash(table, position)) if position else None
        held = [snapshot] if snapshot else []
        if self.pool.num_available == self.pool.count_evictable(held):
            return False
        self.pool.acquire(held)
        table.states = {position: snapshot} if snapshot else {}
        table.spare_slot = self.pool.allocate()
        return True

    def fork(self, parent: PageTable, table: PageTable, position: int) -> Copy:
        """Give a table a slot, for the state that its parent is about to save. One must be left."""
        table.states = {position: self.pool.allocate()}
        return Copy(parent.states[position], table.states[position])

    def advance(self, table: PageTable, start: int, end: int, num_known_tokens: int) -> None:
        """Choose the slots of a chunk from `start` to `end`, and let go of all that are older."""
        source = table.source_slot = table.states.pop(start, 0)
        self._release(table, valid_until=start)
        is_snapshot = self._may_snapshot(table, start) and self.pool.num_available > 0
        if table.spare_slot or is_snapshot:
            destination = table.spare_slot or self.pool.allocate()
            table.spare_slot = 0
            if source:
                self._publish(table, start, source)
                table.states[start] = source
        else:
            destination = source
        table.states[end] = destination
        if self._takes_snapshots and start < num_known_tokens - 1:
            # A later request must still run its last token, to have logits.
            last_boundary = min(end, num_known_tokens - 1) // self._page_size * self._page_size
            self._promise(
                table, {p for p in (table.branch_position, last_boundary) if start < p <= end}
            )

    def reserve_drafts(self, table: PageTable, end: int, num_drafts: int) -> None:
        """Borrow a slot for the state after each draft. The last one accepted will be kept."""
        for position in range(end + 1, end + 1 + num_drafts):
            table.states[position] = self.pool.allocate()

    def unpublish(self, table: PageTable) -> None:
        """Forget every snapshot of a table's tokens."""
        for index in range(table.num_published):
            self.pool.forget(table.page_hash(index, self._page_size))

    def free(self, table: PageTable) -> None:
        self._release(table, valid_until=table.num_published * self._page_size)
        self.pool.release([slot for slot in (table.spare_slot, table.proposer_slot) if slot])
        table.spare_slot = table.proposer_slot = 0

    def _promise(self, table: PageTable, positions: set[int]) -> None:
        """Save the state at these positions too, as far as slots are to spare."""
        for position in sorted(positions):
            if position not in table.states and self.pool.num_available:
                table.states[position] = self.pool.allocate()
            if position in table.states:
                self._promised.setdefault(table, []).append(self._hash(table, position))

    def _release(self, table: PageTable, valid_until: int) -> None:
        """Let go of a table's states. Any past `valid_until` have taken in rejected drafts."""
        for position, slot in sorted(table.states.items()):
            if position <= valid_until and self._may_snapshot(table, position):
                self._publish(table, position, slot)
            self.pool.release([slot])
        table.states.clear()
        self._promised.pop(table, None)

    def _may_snapshot(self, table: PageTable, position: int) -> bool:
        num_pages, remainder = divmod(position, self._page_size)
        return not remainder and 0 < num_pages <= table.num_published

    def _publish(self, table: PageTable, position: int, slot: int) -> None:
        """An answer keeps only its newest snapshot, lest long ones push all prompts' out."""
        own = self._hash(table, position)
        self.pool.publish(slot, own)
        if position > table.num_prompt_tokens:
            if table.answer_snapshot not in (None, own):
                self.pool.forget(table.answer_snapshot)
            table.answer_snapshot = own

    def _hash(self, table: PageTable, position: int) -> bytes:
        return table.page_hash(position // self._page_size - 1, self._page_size)
