"""Estimates a step's time from the model's size, to judge whether drafting pays."""

from collections.abc import Callable
from typing import NamedTuple

from ..model.decoder import Decoder
from ..model.spec import SiteKind
from .policy import StepSeconds


class _Speeds(NamedTuple):
    """What a kind of device achieves."""

    bytes_per_second: float
    flops_per_second: float
    layer_seconds: float
    """What a layer's launches take, however small it is."""
    wait_seconds: float
    """How long the device stands idle each time that the host waits for it."""


# Only their ratios matter. docs/speculation.md says where they come from.
_SPEEDS = {
    "cuda": _Speeds(3e12, 6e14, 35e-6, 400e-6),
    "cpu": _Speeds(1e10, 7e10, 300e-6, 0.0),
}


def estimate_step_seconds(target: Decoder, draft: Decoder | None) -> StepSeconds:
    """The cost of steps of this target, with drafts from this model or else for free."""
    verify_seconds = _forward_seconds(target)
    draft_seconds = _forward_seconds(draft) if draft else lambda _: 0.0
    # The host waits for the step before, and then for the draft model's tokens.
    wait_seconds = _SPEEDS[target.device.type].wait_seconds * (2 if draft else 1)

    def step_seconds(num_seqs: int, num_drafts: int, longest: int) -> float:
        seconds = verify_seconds(num_seqs + num_drafts)
        if longest:
            seconds += wait_seconds + longest * draft_seconds(num_drafts / longest)
        return seconds

    return step_seconds


def _forward_seconds(decoder: Decoder) -> Callable[[float], float]:
    """The time of one pass through a model, from its number of rows."""
    spec = decoder.spec
    speeds = _SPEEDS[decoder.device.type]

    def num_weights(kind: SiteKind) -> int:
        sites = (site for site in spec.sites if site.kind is kind)
        return sum(site.num_experts * site.out_features * site.in_features for site in sites)

    dense = num_weights(SiteKind.LINEAR)
    sparse = num_weights(SiteKind.EXPERTS)
    active_fraction = max((r.top_k / r.num_experts for r in spec.routings), default=1.0)
    launch_seconds = spec.num_layers * speeds.layer_seconds
    seconds_per_weight = decoder.dtype.itemsize / speeds.bytes_per_second
    seconds_per_row = 2 * (dense + sparse * active_fraction) / speeds.flops_per_second

    def seconds(num_rows: float) -> float:
        touched_fraction = 1 - (1 - active_fraction) ** num_rows
        read_seconds = (dense + sparse * touched_fraction) * seconds_per_weight
        return float(launch_seconds + read_seconds + num_rows * seconds_per_row)

    return seconds
