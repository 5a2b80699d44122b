"""Which adapters lie where in the device pool."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from typing import Any, TypeAlias

from ..errors import AdapterError, too_large
from ..extents import first_fit
from ..step import Adapter, Limits, Mix, Placement, Upload

Fetch: TypeAlias = Callable[[Adapter], "futures.Future[Any]"]
"""Starts to get an adapter's weights into host memory."""


def tiles_of(mix: Mix) -> int:
    return sum(adapter.tiles for adapter, _ in mix)


def check_fits(mix: Mix, name: str, limits: Limits, pinned: Collection[Adapter]) -> None:
    """Refuse adapters that would not fit even if they ran alone."""
    adapters, reasons = {adapter for adapter, _ in mix}, []
    room = limits.pool_size - sum(adapter.size for adapter in pinned if adapter not in adapters)
    if (size := sum(adapter.size for adapter in adapters)) > room:
        reasons.append(too_large(size, room) + (", or remove a pinned adapter" if pinned else ""))
    if limits.step_adapters is not None and len(adapters) > limits.step_adapters:
        reasons.append(f"it mixes {len(adapters)} adapters: raise max_loras")
    if (tiles := tiles_of(mix)) > limits.sequence_tiles:
        reasons.append(
            f"it takes {tiles} rank tiles, and a request may use {limits.sequence_tiles}"
        )
    if reasons:
        raise AdapterError.refusing(name, reasons)


class Residency:
    """Gives each adapter one stretch of the pool, and evicts the least recently used.

    An adapter has its place first, then its weights are fetched, and then a plan uploads them.
    """

    def __init__(self, limits: Limits, fetch: Fetch) -> None:
        self._limits, self._fetch = limits, fetch
        self._starts: OrderedDict[Adapter, int] = OrderedDict()
        self._arriving: dict[Adapter, futures.Future[Any]] = {}
        self._mixes: Counter[Mix] = Counter()
        self._held: Counter[Adapter] = Counter()
        self._pinned: frozenset[Adapter] = frozenset()
        self.loads = self.evictions = 0

    @property
    def used(self) -> int:
        return sum(adapter.size for adapter in self._starts)

    def is_held(self, mix: Mix) -> bool:
        return mix in self._mixes

    def acquire(self, mix: Mix) -> bool:
        """Keep a place for these adapters until `release`, if every step then has room for them."""
        if mix and mix not in self._mixes:
            adapters = dict.fromkeys(adapter for adapter, _ in mix)
            if not self._fits_step(mix, adapters) or not self._make_resident(adapters):
                return False
        self._mixes[mix] += 1
        self._held.update(adapter for adapter, _ in mix)
        return True

    def release(self, mix: Mix) -> None:
        self._mixes -= Counter([mix])
        self._held -= Counter(adapter for adapter, _ in mix)
        for adapter in dict(mix):
            self._starts.move_to_end(adapter)
            if adapter in self._arriving and adapter not in self._held:
                self.drop(adapter)

    def is_ready(self, mix: Mix, *, may_wait: bool) -> bool:
        """Whether the next plan may use a mix. If it `may_wait`, that includes for its uploads.

        Raises the error of a fetch that has failed.
        """
        arriving = [self._arriving[adapter] for adapter, _ in mix if adapter in self._arriving]
        fetched = [future.result() for future in arriving if future.done()]
        return not arriving or (may_wait and len(fetched) == len(arriving))

    def take_uploads(self) -> list[Upload]:
        done = [
            a for a, future in self._arriving.items() if future.done() and not future.exception()
        ]
        return [Upload(a, self._starts[a], self._arriving.pop(a).result()) for a in done]

    def wait_for_a_fetch(self, timeout: float) -> None:
        pending = [future for future in self._arriving.values() if not future.done()]
        futures.wait(pending, timeout, futures.FIRST_COMPLETED)

    def placement(self, adapter: Adapter) -> Placement:
        return Placement(adapter, self._starts[adapter])

    def pin(self, adapters: frozenset[Adapter]) -> None:
        """These keep their room. One that finds none now gets it before any other adapter does."""
        self._pinned = adapters
        self._make_resident({})

    def drop(self, adapter: Adapter) -> None:
        self._starts.pop(adapter, None)
        self._arriving.pop(adapter, None)

    def _fits_step(self, mix: Mix, adapters: Iterable[Adapter]) -> bool:
        most = self._limits.step_adapters
        if most is not None and len(self._held.keys() | adapters) > most:
            return False
        return sum(map(tiles_of, (*self._mixes, mix))) <= self._limits.step_tiles

    def _make_resident(self, adapters: dict[Adapter, None]) -> bool:
        """Evict as few idle adapters as will make room. Changes nothing if that cannot be done."""
        wanted, kept = dict.fromkeys((*self._pinned, *adapters)), dict(self._starts)
        # The wanted adapters go last: one that lies badly is moved, by uploading it again.
        idle = sorted((a for a in kept if a not in self._held), key=wanted.__contains__)
        while (placed := self._place(wanted, kept)) is None:
            if not idle:
                return False
            del kept[idle.pop(0)]
        for adapter, start in list(self._starts.items()):
            if adapter not in kept and any(
                adapter is new or (start < at + new.size and at < start + adapter.size)
                for new, at in placed
            ):
                self.drop(adapter)
                self.evictions += 1
        self._starts.update(placed)
        self.loads += len(placed)
        self._arriving |= {adapter: self._fetch(adapter) for adapter, _ in placed}
        return True

    def _place(
        self, adapters: Iterable[Adapter], kept: dict[Adapter, int]
    ) -> list[Placement] | None:
        """Around `kept`, for the adapters that are not in it."""
        taken = [(start, adapter.size) for adapter, start in kept.items()]
        placed = []
        for adapter in adapters:
            if adapter not in kept:
                if (start := first_fit(taken, adapter.size, self._limits.pool_size)) is None:
                    return None
                taken.append((start, adapter.size))
                placed.append(Placement(adapter, start))
        return placed
