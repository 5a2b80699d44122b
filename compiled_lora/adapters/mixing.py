"""Which adapters may run on one request: by their kinds, and by the room that they need."""

from collections.abc import Sequence

from ..errors import AdapterError
from .adapter import Adapter, Mix, PoolLimits, ScaledAdapter


def make_mix(parts: Sequence[ScaledAdapter], names: Sequence[str]) -> Mix:
    """Put adapters together, unless that would have no clear meaning."""
    reasons = []
    for index, (adapter, scale) in enumerate(parts):
        name = names[index]
        others = [other.adapter for other in (*parts[:index], *parts[index + 1 :])]
        if adapter.exclusive_kind == "DoRA" and scale != 1:
            reasons.append(f"{name} is DoRA, which cannot be scaled")
        if adapter.exclusive_kind and others:
            reasons.append(f"{name} is {adapter.exclusive_kind}, which cannot be mixed with others")
        if adapter.replaced and scale != 1:
            reasons.append(f"{name} replaces {min(adapter.replaced)}, so its scale must be 1")
        if clashes := [weight for other in others for weight in adapter.replaced & other.adapted]:
            reasons.append(f"{name} replaces {min(clashes)}, to which another adapter adds LoRA")
    replacing = [name for name, part in zip(names, parts, strict=True) if part.adapter.replaced]
    if len(replacing) > 1:
        reasons.append(f"only one may replace whole weights, and {' and '.join(replacing)} do")
    if {"classify", "embed"} <= {part.adapter.task for part in parts}:
        reasons.append("one classifies and another embeds")
    if reasons:
        raise AdapterError.refusing(" + ".join(names), reasons)
    return Mix(sorted(parts, key=lambda part: not part.adapter.replaced))


def check_fits(
    adapters: Sequence[Adapter], name: str, limits: PoolLimits, pinned_size: int
) -> None:
    """Refuse a request's adapters if they would not fit the pool even with nothing else running.

    `pinned_size` is the room that other adapters have for good.
    """
    distinct = set(adapters)
    size = sum(adapter.size for adapter in distinct)
    room = limits.size - pinned_size
    num_tiles = sum(adapter.num_tiles for adapter in adapters)
    reasons = []
    if size > room:
        advice = ", or remove a pinned adapter" if pinned_size else ""
        reasons.append(too_large(size, room) + advice)
    if limits.max_loras is not None and len(distinct) > limits.max_loras:
        reasons.append(f"it mixes {len(distinct)} adapters: raise max_loras")
    if num_tiles > limits.max_request_tiles:
        reasons.append(
            f"it takes {num_tiles} rank tiles, and a request may use {limits.max_request_tiles}"
        )
    if reasons:
        raise AdapterError.refusing(name, reasons)


def too_large(size: int, room: int) -> str:
    """The reason for refusing adapters that the pool has no room for."""
    return (
        f"it takes {size:,} elements and the device pool has room for {room:,}: "
        "raise max_loras or max_lora_rank, whose product sizes the pool"
    )
