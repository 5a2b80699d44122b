"""The engine's adapters: their ids, their pins, and what a request's choice of them comes to."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .adapters.mixing import make_mix
from .adapters.registry import Lease, Registry
from .adapters.tiers import Budget, Tiers
from .config import EngineConfig
from .errors import AdapterError
from .host import available_memory
from .request import Adapters, LoRARequest, scaled_requests
from .scheduling.residency import check_fits
from .step import Adapter, Limits, Mix
from .targets import Targets

_HOST_SHARE = _DISK_SHARE = 0.25


class Choice(NamedTuple):
    mix: Mix
    leases: Sequence[Lease]
    """Whoever uses the mix keeps these."""
    tokenizer: Any
    """The first that one of the adapters brings, or None."""


class Catalog:
    def __init__(
        self, config: EngineConfig, targets: Targets, limits: Limits, tokenizer: Any
    ) -> None:
        self._enabled, self._limits = config.enable_lora, limits
        weight = targets.embedding.weight
        self.tiers = Tiers(_budget(config), weight.dtype, weight.device, targets.ranks)
        self.registry = Registry(targets, limits.pool_size, self.tiers, tokenizer)
        self._pinned_ids: frozenset[int] = frozenset()

    def choose(self, choices: Sequence[Adapters]) -> list[Choice]:
        """Load what these need. Safe on any thread."""
        parts = {choice: scaled for scaled, choice in ((scaled_requests(c), c) for c in choices)}
        wanted = [request for scaled in parts.values() for request, _ in scaled]
        if wanted and not self._enabled:
            raise AdapterError.refusing(repr(wanted[0].lora_name), ["enable_lora is False"])
        loaded, chosen = self.registry.load(wanted, self._check_new), {}
        for choice, scaled in parts.items():
            own = [loaded[request.lora_int_id] for request, _ in scaled]
            names = [repr(request.lora_name) for request, _ in scaled]
            pairs = [
                (entry.lease.adapter, scale) for entry, (_, scale) in zip(own, scaled, strict=True)
            ]
            mix = make_mix(pairs, names)
            check_fits(mix, " + ".join(names), self._limits, self.pinned())
            own.sort(key=lambda entry: not entry.lease.adapter.replaced)
            tokenizer = next((e.tokenizer for e in own if e.tokenizer is not None), None)
            chosen[choice] = Choice(mix, [entry.lease for entry in own], tokenizer)
        return [chosen[choice] for choice in choices]

    def pinned(self, without: int | None = None) -> frozenset[Adapter]:
        entries = map(self.registry.get, self._pinned_ids - {without})
        return frozenset(entry.lease.adapter for entry in entries if entry)

    def pin(self, lora_id: int, in_use: Iterable[Mix]) -> None:
        """Refused if that would leave no room for a request that has been accepted."""
        if (entry := self.registry.get(lora_id)) is None:
            raise ValueError(f"no adapter has the id {lora_id!r}: call add_lora first")
        adapter = entry.lease.adapter
        check_fits(((adapter, 1.0),), f"{lora_id} pinned", self._limits, self.pinned())
        for mix in set(in_use):
            check_fits(
                mix, f"in use, if {lora_id} is pinned", self._limits, self.pinned() | {adapter}
            )
        self._pinned_ids |= {lora_id}

    def remove(self, lora_id: int) -> bool:
        self._pinned_ids -= {lora_id}
        return self.registry.remove(lora_id)

    def _check_new(self, adapter: Adapter, request: LoRARequest) -> None:
        name, lora_id = repr(request.lora_name), request.lora_int_id
        check_fits(((adapter, 1.0),), name, self._limits, self.pinned(without=lora_id))
        old = self.registry.get(lora_id)
        if old and lora_id in self._pinned_ids and adapter.size > old.lease.adapter.size:
            reason = "it is larger than the pinned adapter that it replaces: remove that one first"
            raise AdapterError.refusing(name, [reason])


def _budget(config: EngineConfig) -> Budget:
    host, disk = config.lora_host_memory_bytes, config.lora_disk_bytes
    if host is None:
        host = int(available_memory() * _HOST_SHARE)
    if disk is None:
        disk = int(shutil.disk_usage(tempfile.gettempdir()).free * _DISK_SHARE)
    return Budget(host, config.max_cpu_loras, disk)
