"""What refers to each adapter: ids, pins and leases. It reads nothing, and holds no weights."""

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..api.lora_request import LoRARequest, ScaledLoRA
from ..errors import AdapterError, RequestError
from ..model.hf.tokenizer import Tokenizer
from .adapter import Adapter, Mix, PoolLimits, ScaledAdapter
from .mixing import check_fits, make_mix
from .pins import Pins


@dataclass(frozen=True, eq=False)
class Lease:
    """One request's hold on its adapters, whatever becomes of their ids, until it is released."""

    mix: Mix
    tokenizer: Tokenizer | None
    """The first that one of the adapters brings, if any does."""


class Registration(NamedTuple):
    """What an id names."""

    adapter: Adapter
    tokenizer: Tokenizer | None
    path: str
    """Where it was read from."""
    name: str


class Accounts:
    """Counts references to adapters, and refuses what the pool could never hold.

    For one thread at a time.
    """

    def __init__(self, limits: PoolLimits) -> None:
        self.by_id: dict[int, Registration] = {}
        self.pins = Pins()
        self.references: Counter[Adapter] = Counter()
        self.unreferenced: weakref.WeakSet[Adapter] = weakref.WeakSet()
        """Those that have yet to be freed. One that no tier has goes by itself."""
        self._limits = limits
        self._by_hash: dict[bytes, Adapter] = {}
        self._leases: set[Lease] = set()

    def hold(self, adapter: Adapter) -> Adapter:
        """Add a reference to the one adapter that has this one's hash, and return that."""
        adapter = self._by_hash.setdefault(adapter.content_hash, adapter)
        self.references[adapter] += 1
        return adapter

    def dereference(self, adapters: Iterable[Adapter]) -> None:
        for adapter in adapters:
            self.references[adapter] -= 1
            if not self.references[adapter]:
                del self.references[adapter]
                del self._by_hash[adapter.content_hash]
                self.unreferenced.add(adapter)

    def unknown(self, lora_ids: Iterable[int]) -> set[int]:
        return {lora_id for lora_id in lora_ids if lora_id not in self.by_id}

    def check_new(self, request: LoRARequest, adapter: Adapter) -> None:
        """Refuse an adapter for which the pins leave no room."""
        name = repr(request.lora_name)
        pinned_size = self.pins.size_beside([adapter], without_id=request.lora_int_id)
        check_fits([adapter], name, self._limits, pinned_size)
        is_pinned = request.lora_int_id in self.pins
        if is_pinned and adapter.size > self.by_id[request.lora_int_id].adapter.size:
            reason = "it is larger than the pinned adapter that it replaces: remove that one first"
            raise AdapterError.refusing(name, [reason])

    def register(self, request: LoRARequest, registration: Registration) -> Registration:
        """Give an id its adapter, which takes over any pin. Returns what the id then names."""
        previous = self.by_id.get(request.lora_int_id)
        if previous and not request.load_inplace:
            return previous  # another thread has reloaded the id meanwhile
        self.by_id[request.lora_int_id] = registration
        self.hold(registration.adapter)
        if request.lora_int_id in self.pins:
            self.pins.add(request.lora_int_id, registration.adapter)
        if previous:
            self.dereference([previous.adapter])
        return registration

    def remove(self, lora_id: int) -> bool:
        self.pins.discard(lora_id)
        if registration := self.by_id.pop(lora_id, None):
            self.dereference([registration.adapter])
        return registration is not None

    def pin(self, lora_id: int) -> None:
        if lora_id not in self.by_id:
            raise RequestError(f"no adapter has the id {lora_id!r}: call add_lora first", "lora_id")
        adapter = self.by_id[lora_id].adapter
        check_fits([adapter], f"{lora_id} pinned", self._limits, self.pins.size_beside([adapter]))
        for mix in {lease.mix for lease in self._leases}:
            pinned_size = self.pins.size_beside([adapter, *mix.adapters])
            if adapter not in mix.adapters:
                pinned_size += adapter.size
            check_fits(mix.adapters, f"in use, if {lora_id} is pinned", self._limits, pinned_size)
        self.pins.add(lora_id, adapter)

    def lease(
        self, choices: Sequence[tuple[ScaledLoRA, ...]], by_id: Mapping[int, Registration]
    ) -> list[Lease]:
        """A lease for each choice, or none at all. `by_id` has what their ids name."""
        resolved = {parts: self._resolve(parts, by_id) for parts in dict.fromkeys(choices)}
        leases = [Lease(*resolved[parts]) for parts in choices]
        for lease in leases:
            self._leases.add(lease)
            self.references.update(lease.mix.adapters)
        return leases

    def release(self, lease: Lease) -> None:
        if lease in self._leases:
            self._leases.remove(lease)
            self.dereference(lease.mix.adapters)

    def _resolve(
        self, parts: Sequence[ScaledLoRA], by_id: Mapping[int, Registration]
    ) -> tuple[Mix, Tokenizer | None]:
        found = [by_id[part.lora.lora_int_id] for part in parts]
        names = [repr(part.lora.lora_name) for part in parts]
        scaled = [ScaledAdapter(r.adapter, p.scale) for r, p in zip(found, parts, strict=True)]
        mix = make_mix(scaled, names)
        pinned_size = self.pins.size_beside(mix.adapters)
        check_fits(mix.adapters, " + ".join(names), self._limits, pinned_size)
        found.sort(key=lambda registration: not registration.adapter.replaced)
        return mix, next((r.tokenizer for r in found if r.tokenizer is not None), None)
