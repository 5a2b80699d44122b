"""Decides which adapters lie where in the device pool. It needs no torch."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from typing import TYPE_CHECKING, TypeAlias

from ...utils.arena import Arena, Region
from ..adapter import Adapter, Mix, Placement, PoolLimits, Upload

if TYPE_CHECKING:
    from torch import Tensor

Fetch: TypeAlias = Callable[[Adapter], "futures.Future[Tensor]"]
"""Starts to get an adapter's weights into host memory."""

_MAX_VICTIMS_TRIED = 16


class PoolAllocator:
    """Gives each adapter in use one region of the pool, and evicts the least recently used.

    An adapter has its place first, then its weights are fetched, and then a plan uploads them.
    One that is larger than the adapter it evicts also evicts the idle ones that lie after that.
    So what a step asks of this class costs no more when more adapters are resident.
    """

    def __init__(self, limits: PoolLimits, fetch: Fetch, pinned: Collection[Adapter] = ()) -> None:
        """`pinned` is its owner's, who calls `place_pinned` after changing it."""
        self.num_loads = 0
        self.num_evictions = 0
        self._limits = limits
        self._fetch = fetch
        self._owners_pins = pinned
        self._pinned: dict[Adapter, None] = {}
        """The owner's pins, as of the last `place_pinned`."""
        self._unplaced_pins: dict[Adapter, None] = {}
        self._arena: Arena[Adapter] = Arena(limits.size)
        self._kept: Arena[Adapter] = Arena(limits.size)
        """The same pool with only the held and the pinned adapters: its gaps can be had."""
        self._evictable: OrderedDict[Adapter, None] = OrderedDict()
        """Resident, but neither held nor pinned. Least recently used first."""
        self._fetching: dict[Adapter, futures.Future[Tensor]] = {}
        self._held_mixes: Counter[Mix] = Counter()
        self._held_adapters: Counter[Adapter] = Counter()
        self._num_held_tiles = 0
        self._refused: Mix | None = None
        """A mix that found no room, and need not look again until some has been freed."""

    @property
    def used(self) -> int:
        """Elements of the pool that adapters take."""
        return self._arena.used

    def is_resident(self, adapter: Adapter) -> bool:
        """Whether it has a place, and its weights have been sent there."""
        return adapter in self._arena.regions and adapter not in self._fetching

    def acquire(self, mix: Mix) -> bool:
        """Keep a place for these adapters until `release`, if every step then has room for them."""
        if mix and mix not in self._held_mixes:
            if mix == self._refused or not self._fits_step(mix):
                return False
            if not self._make_resident(mix.adapters):
                self._refused = mix
                return False
            self._num_held_tiles += mix.num_tiles
            for adapter in mix.adapters:
                self._held_adapters[adapter] += 1
                self._update_evictable(adapter)
        self._held_mixes[mix] += 1
        return True

    def release(self, mix: Mix) -> None:
        self._held_mixes[mix] -= 1
        if self._held_mixes[mix]:
            return
        del self._held_mixes[mix]
        self._num_held_tiles -= mix.num_tiles
        self._refused = None
        for adapter in mix.adapters:
            self._held_adapters[adapter] -= 1
            if not self._held_adapters[adapter]:
                del self._held_adapters[adapter]
                self._update_evictable(adapter)
                if adapter in self._fetching:
                    self.drop(adapter)

    def is_ready(self, mix: Mix, *, may_wait_for_upload: bool) -> bool:
        """Whether the next plan may use a held mix. Raises the error of a fetch that has failed."""
        fetches = [self._fetching[adapter] for adapter in mix.adapters if adapter in self._fetching]
        fetched = [fetch.result() for fetch in fetches if fetch.done()]
        return not fetches or (may_wait_for_upload and len(fetched) == len(fetches))

    def placement(self, adapter: Adapter) -> Placement:
        return Placement(adapter, self._arena.regions[adapter].start)

    def take_uploads(self) -> list[Upload]:
        """The weights that have reached host memory since the last call."""
        arrived = [a for a, f in self._fetching.items() if f.done() and not f.exception()]
        return [Upload(self.placement(a), self._fetching.pop(a).result()) for a in arrived]

    def upload_again(self, uploads: Iterable[Upload]) -> None:
        """Take back the uploads of a step that has failed, and may not have made them."""
        for placement, _ in uploads:
            if placement.adapter in self._arena.regions:
                self._start_fetch(placement.adapter)

    def wait_for_a_fetch(self, timeout: float) -> None:
        pending = [fetch for fetch in self._fetching.values() if not fetch.done()]
        futures.wait(pending, timeout, futures.FIRST_COMPLETED)

    def place_pinned(self) -> None:
        """Make the pinned adapters resident. One that finds no room gets it before any other."""
        before = self._pinned
        self._pinned = dict.fromkeys(self._owners_pins)
        self._unplaced_pins = {a: None for a in self._pinned if a not in self._arena.regions}
        self._refused = None
        for adapter in before.keys() ^ self._pinned.keys():
            self._update_evictable(adapter)
        self._make_resident([])

    def clear(self) -> None:
        """Take the pool's contents as lost. Held adapters keep their places, for `refill`."""
        self._pinned = {}
        self._unplaced_pins = {}
        self._fetching.clear()
        for adapter in [each for each in self._arena.regions if each not in self._held_adapters]:
            self.drop(adapter)

    def refill(self) -> None:
        """After `clear`: have the held and the pinned adapters uploaded again."""
        self.clear()  # of those whose requests have ended meanwhile
        for adapter in self._held_adapters:
            self._start_fetch(adapter)
        self.place_pinned()

    def drop(self, adapter: Adapter) -> None:
        if adapter in self._arena.regions:
            self._arena.remove(adapter)
            self._update_evictable(adapter)
            self._fetching.pop(adapter, None)
            self._refused = None
            if adapter in self._pinned:
                self._unplaced_pins[adapter] = None

    def _update_evictable(self, adapter: Adapter) -> None:
        region = self._arena.regions.get(adapter)
        is_kept = adapter in self._held_adapters or adapter in self._pinned
        if adapter in self._kept.regions:
            self._kept.remove(adapter)
        if region and is_kept:
            self._kept.add(adapter, region)
        if region and not is_kept:
            self._evictable.setdefault(adapter)
        else:
            self._evictable.pop(adapter, None)

    def _fits_step(self, mix: Mix) -> bool:
        num_adapters = len(self._held_adapters)
        num_adapters += len({a for a in mix.adapters if a not in self._held_adapters})
        if self._limits.max_loras is not None and num_adapters > self._limits.max_loras:
            return False
        return self._num_held_tiles + mix.num_tiles <= self._limits.max_step_tiles

    def _make_resident(self, adapters: Iterable[Adapter]) -> bool:
        """Evict idle adapters to make room. Changes nothing if that cannot be done."""
        wanted = dict.fromkeys((*self._unplaced_pins, *adapters))
        missing = [adapter for adapter in wanted if adapter not in self._arena.regions]
        if not missing:
            return True
        room = self._limits.size - self._kept.used
        room -= sum(adapter.size for adapter in wanted if adapter in self._evictable)
        if sum(adapter.size for adapter in missing) > room:
            return False
        placements = self._place_over_idle(missing, wanted) or self._place_afresh(wanted)
        if not placements:
            return False
        for new in placements:
            for old in {new.adapter, *self._arena.owners_in(new.region)}:
                self.num_evictions += old in self._arena.regions
                self.drop(old)
        for new in placements:
            self._arena.add(new.adapter, new.region)
            self._update_evictable(new.adapter)
            self._unplaced_pins.pop(new.adapter, None)
            self._start_fetch(new.adapter)
        self.num_loads += len(placements)
        return True

    def _place_over_idle(
        self, missing: Iterable[Adapter], wanted: Collection[Adapter]
    ) -> list[Placement] | None:
        """Places in gaps, or else where the least recently used lie, if each adapter finds one."""
        placements: list[Placement] = []
        taken = [self._arena.regions[each] for each in wanted if each in self._evictable]

        def is_available(region: Region) -> bool:
            return (
                region.stop <= self._limits.size
                and not any(map(region.overlaps, taken))
                and not any(self._kept.owners_in(region))
            )

        for adapter in missing:
            starts = itertools.chain(
                self._arena.gap_starts(adapter.size),
                [last.region.stop for last in placements[-1:]],
                map(
                    self._arena.start_of_gap_before,
                    itertools.islice(self._evictable, _MAX_VICTIMS_TRIED),
                ),
                self._kept.gap_starts(adapter.size),
            )
            start = next((at for at in starts if is_available(Region(at, adapter.size))), None)
            if start is None:
                return None
            placements.append(Placement(adapter, start))
            taken.append(placements[-1].region)
        return placements

    def _place_afresh(self, wanted: dict[Adapter, None]) -> list[Placement] | None:
        """The last resort: move the pinned and wanted adapters too, by uploading them again."""
        arena: Arena[Adapter] = Arena(self._limits.size)
        for adapter in self._held_adapters:
            arena.add(adapter, self._arena.regions[adapter])
        largest = max(adapter.size for adapter in wanted if adapter not in self._held_adapters)
        if next(arena.gap_starts(largest), None) is None:  # before the pins, which may be many
            return None
        placements = []
        for adapter in self._pinned | wanted:
            if adapter not in self._held_adapters:
                start = next(arena.gap_starts(adapter.size), None)
                if start is None:
                    return None
                arena.add(adapter, Region(start, adapter.size))
                placements.append(Placement(adapter, start))
        return [new for new in placements if new.region != self._arena.regions.get(new.adapter)]

    def _start_fetch(self, adapter: Adapter) -> None:
        try:
            self._fetching[adapter] = self._fetch(adapter)
        except Exception as error:  # `is_ready` raises it, for the requests that it concerns
            self._fetching[adapter] = futures.Future()
            self._fetching[adapter].set_exception(error)
