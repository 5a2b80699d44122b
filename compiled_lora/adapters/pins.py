"""The ids whose adapters are never evicted, with a running account of the room that they take."""

from collections import Counter
from collections.abc import Iterable

from .adapter import Adapter


class Pins:
    """Pinned ids and their adapters. Several ids may name one adapter, which then counts once."""

    def __init__(self) -> None:
        self.has_changed = False
        """Whether `take_adapters` would give another answer than it last did."""
        self._by_id: dict[int, Adapter] = {}
        self._num_ids: Counter[Adapter] = Counter()
        self._size = 0

    def __contains__(self, lora_id: int) -> bool:
        return lora_id in self._by_id

    def add(self, lora_id: int, adapter: Adapter) -> None:
        """Pin an id's adapter, in place of any that the id had."""
        self.discard(lora_id)
        self._by_id[lora_id] = adapter
        self._num_ids[adapter] += 1
        if self._num_ids[adapter] == 1:
            self._size += adapter.size
            self.has_changed = True

    def discard(self, lora_id: int) -> None:
        if (adapter := self._by_id.pop(lora_id, None)) is None:
            return
        self._num_ids[adapter] -= 1
        if not self._num_ids[adapter]:
            del self._num_ids[adapter]
            self._size -= adapter.size
            self.has_changed = True

    def take_adapters(self) -> set[Adapter]:
        self.has_changed = False
        return set(self._num_ids)

    def size_beside(self, adapters: Iterable[Adapter], without_id: int | None = None) -> int:
        """Elements that the other pinned adapters take, if `without_id` were not pinned."""
        left_out = set(adapters)
        own = None if without_id is None else self._by_id.get(without_id)
        if own and self._num_ids[own] == 1:
            left_out.add(own)
        return self._size - sum(adapter.size for adapter in left_out if adapter in self._num_ids)
