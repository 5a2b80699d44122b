"""What one sequence holds of the KV cache, and what identifies its contents."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple


class Copy(NamedTuple):
    """Two pages, or two state slots."""

    source: int
    destination: int


class Fork(NamedTuple):
    """What a table that shares another's prompt must be given, once that has been computed."""

    pages: Sequence[Copy] = ()
    """The prompt's last in each group, unless it is full: each answer goes on to write there."""
    states: Sequence[Copy] = ()


class PageTable:
    """One sequence's pages and state slots."""

    def __init__(self, token_ids: "array[int]", salt: bytes = b"", salted_from: int = 0) -> None:
        """`salt` is all but the tokens that decides the contents, from position `salted_from`."""
        self.pages = array("i")
        """For each page of tokens in order, its number in each group; 0 once it is freed."""
        self.num_published = 0
        """Pages of tokens that the prefix cache has been offered."""
        self.num_prompt_tokens = len(token_ids)

        self.states: dict[int, int] = {}
        """The slots that it holds, by how many tokens their state has taken in, or is about to."""
        self.source_slot = 0
        """The slot from which its newest chunk starts; 0 at position 0."""
        self.spare_slot = 0
        """Reserved at admission, for its first chunk to save into."""
        self.proposer_slot = 0
        """For a draft model's own state, which lags behind."""
        self.branch_position = 0
        """Where its tokens part from a prefix whose pages were cached, but not its state."""
        self.answer_snapshot: bytes | None = None
        """The hash of its newest snapshot past the prompt."""

        self._token_ids = token_ids  # the sequence's own, which grow
        self._salt = salt
        self._salted_from = salted_from
        self._root = bytes(32)
        self._salted_ranges: list[tuple[range, bytes]] = []
        self._hashes: list[bytes] = []

    def salt_every_page(self, salt: bytes) -> None:
        """Note that all of its contents will be computed another way. It may hold no page."""
        self._root = hashlib.sha256(salt).digest()
        self._hashes = []

    def salt_range(self, positions: range, salt: bytes) -> None:
        """Note what these positions hold that their tokens do not say, before any page is held."""
        self._salted_ranges.append((positions, salt))

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Identifies a full page by its tokens, its salts and every page before it."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * page_size
            parent = self._hashes[-1] if self._hashes else self._root
            tokens = self._token_ids[start : start + page_size].tobytes()
            salt = self._salt if start + page_size > self._salted_from else b""
            for positions, own in self._salted_ranges:
                if positions.start < start + page_size and start < positions.stop:
                    salt += own
            self._hashes.append(hashlib.sha256(parent + tokens + salt).digest())
        return self._hashes[index]
