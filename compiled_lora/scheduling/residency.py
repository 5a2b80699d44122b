"""Which adapters lie where in the device pool."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from ..errors import AdapterError
from ..step import Adapter, Limits, Mix, Placement


def tiles_of(mix: Mix) -> int:
    return sum(adapter.tiles for adapter, _ in mix)


class Residency:
    """Gives each adapter one stretch of the pool, and evicts the least recently used."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._starts: OrderedDict[Adapter, int] = OrderedDict()
        self._uploads: list[Placement] = []
        self._mixes: Counter[Mix] = Counter()
        self._held: Counter[Adapter] = Counter()

    def check(self, mix: Mix, name: str) -> None:
        """Refuse adapters that would not fit even if they ran alone."""
        adapters, limits = {adapter for adapter, _ in mix}, self._limits
        reasons = []
        if (size := sum(adapter.size for adapter in adapters)) > limits.pool_size:
            reasons.append(
                f"it takes {size:,} elements and the device pool holds {limits.pool_size:,}: "
                "raise max_loras or max_lora_rank, whose product sizes the pool"
            )
        if limits.step_adapters is not None and len(adapters) > limits.step_adapters:
            reasons.append(f"it mixes {len(adapters)} adapters: raise max_loras")
        if tiles_of(mix) > limits.sequence_tiles:
            reasons.append(
                f"it takes {tiles_of(mix)} rank tiles and a request may use {limits.sequence_tiles}"
            )
        if reasons:
            raise AdapterError.refusing(name, reasons)

    def acquire(self, mix: Mix) -> bool:
        """Hold the mix's adapters in the pool, if there is room now."""
        if mix not in self._mixes:
            adapters = dict.fromkeys(adapter for adapter, _ in mix)
            if not self._fits_step(mix, adapters) or not self._make_resident(adapters):
                return False
        self._mixes[mix] += 1
        self._held.update(adapter for adapter, _ in mix)
        return True

    def release(self, mix: Mix) -> None:
        self._mixes -= Counter([mix])
        self._held -= Counter(adapter for adapter, _ in mix)
        for adapter, _ in mix:
            self._starts.move_to_end(adapter)

    def placement(self, adapter: Adapter) -> Placement:
        return Placement(adapter, self._starts[adapter])

    def take_uploads(self) -> list[Placement]:
        uploads, self._uploads = self._uploads, []
        return uploads

    def _fits_step(self, mix: Mix, adapters: Iterable[Adapter]) -> bool:
        most = self._limits.step_adapters
        if most is not None and len(self._held.keys() | adapters) > most:
            return False
        return sum(map(tiles_of, (*self._mixes, mix))) <= self._limits.step_tiles

    def _make_resident(self, adapters: dict[Adapter, None]) -> bool:
        """Evict as few idle adapters as will make room. Changes nothing if that cannot be done."""
        kept = dict(self._starts)
        # The wanted adapters go last: one that lies badly is moved, by uploading it again.
        idle = sorted((a for a in kept if a not in self._held), key=adapters.__contains__)
        while (placed := self._place(adapters, kept)) is None:
            if not idle:
                return False
            del kept[idle.pop(0)]
        for adapter, start in list(self._starts.items()):
            if adapter not in kept and any(
                adapter is new or (start < at + new.size and at < start + adapter.size)
                for new, at in placed
            ):
                del self._starts[adapter]
        self._starts.update(placed)
        self._uploads += placed
        return True

    def _place(
        self, adapters: Iterable[Adapter], kept: dict[Adapter, int]
    ) -> list[Placement] | None:
        """First fit, around `kept`, for the adapters that are not in it."""
        taken = [(start, start + adapter.size) for adapter, start in kept.items()]
        placed = []
        for adapter in adapters:
            if adapter in kept:
                continue
            start = 0
            for begin, end in sorted(taken):
                if begin - start >= adapter.size:
                    break
                start = end
            if start + adapter.size > self._limits.pool_size:
                return None
            taken.append((start, start + adapter.size))
            placed.append(Placement(adapter, start))
        return placed
