"""The scheduler's side of speculative decoding."""

from typing import Protocol

from ..kv_cache.manager import KVCacheManager
from .sequence import Sequence


class Drafter(Protocol):
    """What the scheduler asks of speculative decoding."""

    def would_draft(self, running: list[Sequence]) -> bool:
        """Whether the next step is likely to have drafts."""

    def draft(
        self, decoding: list[Sequence], num_seqs: int, spare_rows: int, kv_cache: KVCacheManager
    ) -> None:
        """Give drafts to some of the decoding sequences, in a step of `num_seqs` sequences."""

    def settle(self, sequence: Sequence, num_accepted: int) -> None:
        """Take a sequence's drafts back, once its step has verified them."""
