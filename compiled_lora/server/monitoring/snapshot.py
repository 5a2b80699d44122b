"""All that the metrics say of an engine, as its process hands that to the HTTP process."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

from ...api.stats import Acceptance, EngineStats
from .counts import Counts
from .labels import BASE, OTHER, ByAdapter

if TYPE_CHECKING:
    from ...engine.core import EngineCore
    from ...engine.request_state import RequestState


class EngineSnapshot(NamedTuple):
    """An engine between two steps. It shares the engine's counts, so pickle it before the next."""

    stats: EngineStats
    total: Counts
    by_adapter: Mapping[str, Counts]
    acceptance: Mapping[str, Acceptance]
    running_adapters: Collection[str]
    waiting_adapters: Collection[str]
    max_loras: int
    """Most adapters that a step can have."""
    resident: Mapping[str, Mapping[str, int]]
    """For each tier, how many of its adapters have each label."""
    page_size: int
    num_pages: int
    """Of one layer group, so that they hold `page_size` times as many tokens."""

    @classmethod
    def take(
        cls,
        core: "EngineCore",
        requests: Collection["RequestState"],
        total: Counts,
        by_adapter: ByAdapter[Counts],
    ) -> Self:
        """Read the engine and its open requests, on the thread that steps."""
        in_batch = set(core.scheduler.running)
        running: set[str | None] = set()
        waiting: set[str | None] = set()
        for request in requests:
            names = waiting if in_batch.isdisjoint(request.sequences) else running
            names |= request.adapter_names()
        limits = core.limits
        tiers = core.adapters.resident_names()._asdict()
        return cls(
            stats=core.stats(),
            total=total,
            by_adapter=by_adapter.values,
            acceptance=_capped(core.acceptance, by_adapter.max_labels),
            running_adapters=list(filter(None, running)),
            waiting_adapters=list(filter(None, waiting)),
            max_loras=limits.max_step_adapters,
            resident={tier: _by_label(tiers[tier], by_adapter.max_labels) for tier in tiers},
            page_size=limits.page_size,
            num_pages=limits.pages_per_group,
        )


def _by_label(names: list[str], max_labels: int) -> dict[str, int]:
    return dict.fromkeys(names[:max_labels], 1) | {OTHER: len(names[max_labels:])}


def _capped(by_name: Mapping[str | None, Acceptance], max_labels: int) -> dict[str, Acceptance]:
    """By label. The adapters that drafted first keep theirs, so that no count ever falls."""
    names = list(filter(None, by_name))
    by_label = {name: by_name[name] for name in names[:max_labels]}
    if rest := names[max_labels:]:
        by_label[OTHER] = sum((by_name[name] for name in rest), Acceptance())
    if None in by_name:
        by_label[BASE] = by_name[None]
    return by_label
