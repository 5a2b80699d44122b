"""Which adapters may share a request."""

from collections.abc import Sequence

from ..errors import AdapterError
from ..step import Adapter, Mix


def make_mix(parts: Sequence[tuple[Adapter, float]], names: Sequence[str]) -> Mix:
    """An adapter with whole weights of its own goes first, where the model looks for them."""
    reasons = []
    for index, (adapter, scale) in enumerate(parts):
        name, others = names[index], [*parts[:index], *parts[index + 1 :]]
        if adapter.solitary == "DoRA" and scale != 1:
            reasons.append(f"{name} is DoRA, which cannot be scaled")
        if adapter.solitary and others:
            reasons.append(f"{name} is {adapter.solitary}, which cannot be mixed with others")
        if adapter.replaced and scale != 1:
            reasons.append(f"{name} replaces {min(adapter.replaced)}, so its scale must be 1")
        if clash := [n for other, _ in others for n in sorted(adapter.replaced & other.adapted)]:
            reasons.append(f"{name} replaces {clash[0]}, to which another adapter adds LoRA")
    if len(replacing := [n for n, (a, _) in zip(names, parts, strict=True) if a.replaced]) > 1:
        reasons.append(f"only one may replace whole weights, and {' and '.join(replacing)} do")
    if reasons:
        raise AdapterError.refusing(" + ".join(names), reasons)
    return tuple(sorted(parts, key=lambda part: not part[0].replaced))
