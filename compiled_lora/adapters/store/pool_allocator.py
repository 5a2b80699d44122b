"""Decides which adapters lie where in the device pool. It needs no torch."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent import futures
from typing import TYPE_CHECKING, TypeAlias

from ...utils.first_fit import first_fit
from ..adapter import Adapter, Mix, Placement, PoolLimits, Upload

if TYPE_CHECKING:
    from torch import Tensor

Fetch: TypeAlias = Callable[[Adapter], "futures.Future[Tensor]"]
"""Starts to get an adapter's weights into host memory."""


class PoolAllocator:
    """Gives each adapter in use one region of the pool, and evicts the least recently used.

    An adapter has its place first, then its weights are fetched, and then a plan uploads them.
    """

    def __init__(self, limits: PoolLimits, fetch: Fetch, pinned: Collection[Adapter] = ()) -> None:
        """`pinned` is its owner's, who calls `place_pinned` after changing it."""
        self.num_loads = 0
        self.num_evictions = 0
        self._limits = limits
        self._fetch = fetch
        self._pinned = pinned
        self._placements: OrderedDict[Adapter, Placement] = OrderedDict()
        """Least recently used first."""
        self._fetching: dict[Adapter, futures.Future[Tensor]] = {}
        self._held_mixes: Counter[Mix] = Counter()
        self._held_adapters: Counter[Adapter] = Counter()

    @property
    def used(self) -> int:
        """Elements of the pool that adapters take."""
        return sum(adapter.size for adapter in self._placements)

    def acquire(self, mix: Mix) -> bool:
        """Keep a place for these adapters until `release`, if every step then has room for them."""
        is_new = mix and mix not in self._held_mixes
        if is_new and not (self._fits_step(mix) and self._make_resident(mix.adapters)):
            return False
        self._held_mixes[mix] += 1
        self._held_adapters.update(mix.adapters)
        return True

    def release(self, mix: Mix) -> None:
        self._held_mixes -= Counter([mix])
        self._held_adapters -= Counter(mix.adapters)
        for adapter in dict.fromkeys(mix.adapters):
            self._placements.move_to_end(adapter)
            if adapter in self._fetching and adapter not in self._held_adapters:
                self.drop(adapter)

    def is_held(self, mix: Mix) -> bool:
        return mix in self._held_mixes

    def is_ready(self, mix: Mix, *, may_wait_for_upload: bool) -> bool:
        """Whether the next plan may use a held mix. Raises the error of a fetch that has failed."""
        fetches = [self._fetching[adapter] for adapter in mix.adapters if adapter in self._fetching]
        fetched = [fetch.result() for fetch in fetches if fetch.done()]
        return not fetches or (may_wait_for_upload and len(fetched) == len(fetches))

    def placement(self, adapter: Adapter) -> Placement:
        return self._placements[adapter]

    def take_uploads(self) -> list[Upload]:
        """The weights that have reached host memory since the last call."""
        arrived = [a for a, f in self._fetching.items() if f.done() and not f.exception()]
        return [Upload(self._placements[a], self._fetching.pop(a).result()) for a in arrived]

    def wait_for_a_fetch(self, timeout: float) -> None:
        pending = [fetch for fetch in self._fetching.values() if not fetch.done()]
        futures.wait(pending, timeout, futures.FIRST_COMPLETED)

    def place_pinned(self) -> None:
        """Make the pinned adapters resident. One that finds no room gets it before any other."""
        self._make_resident([])

    def drop(self, adapter: Adapter) -> None:
        self._placements.pop(adapter, None)
        self._fetching.pop(adapter, None)

    def _fits_step(self, mix: Mix) -> bool:
        max_loras = self._limits.max_loras
        if max_loras is not None and len(self._held_adapters.keys() | mix.adapters) > max_loras:
            return False
        num_tiles = mix.num_tiles + sum(held.num_tiles for held in self._held_mixes)
        return num_tiles <= self._limits.max_step_tiles

    def _make_resident(self, adapters: Iterable[Adapter]) -> bool:
        """Evict as few idle adapters as will make room. Changes nothing if that cannot be done."""
        wanted = dict.fromkeys((*self._pinned, *adapters))
        kept = dict(self._placements)
        # The wanted adapters go last: one that lies badly is moved, by uploading it again.
        idle = sorted((a for a in kept if a not in self._held_adapters), key=wanted.__contains__)
        while (placed := self._place_around(kept, wanted)) is None:
            if not idle:
                return False
            del kept[idle.pop(0)]
        for adapter, old in list(self._placements.items()):
            if adapter not in kept and any(
                new.adapter is adapter or new.region.overlaps(old.region) for new in placed
            ):
                self.drop(adapter)
                self.num_evictions += 1
        for new in placed:
            self._placements[new.adapter] = new
            self._fetching[new.adapter] = self._fetch(new.adapter)
        self.num_loads += len(placed)
        return True

    def _place_around(
        self, kept: Mapping[Adapter, Placement], adapters: Iterable[Adapter]
    ) -> list[Placement] | None:
        """Places for those of the adapters that are not in `kept`, if all of them find one."""
        missing = [adapter for adapter in adapters if adapter not in kept]
        taken = [placement.region for placement in kept.values()] if missing else []
        placed = []
        for adapter in missing:
            region = first_fit(taken, adapter.size, self._limits.size)
            if region is None:
                return None
            taken.append(region)
            placed.append(Placement(adapter, region.start))
        return placed
