"""Estimates a step's time from the model's size, to judge whether drafting pays."""

from collections.abc import Callable
from typing import NamedTuple

from ..model.binding import quantized_weight_of
from ..model.decoder import Decoder
from ..model.spec import Site, SiteKind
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
    "cuda": _Speeds(3e12, 6e14, 20e-6, 400e-6),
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


class _Size(NamedTuple):
    """How much of a model is of one kind."""

    num_weights: int
    num_bytes: float


def _size_of(decoder: Decoder, kind: SiteKind) -> _Size:
    sites = [site for site in decoder.spec.sites if site.kind is kind]
    counts = [site.num_experts * site.out_features * site.in_features for site in sites]
    widths = [_bytes_per_weight(decoder, site) for site in sites]
    return _Size(sum(counts), sum(n * width for n, width in zip(counts, widths, strict=True)))


def _bytes_per_weight(decoder: Decoder, site: Site) -> float:
    """A CPU widens a quantised weight in memory before it multiplies, and so reads no less."""
    quantized = quantized_weight_of(decoder.model.get_parameter(site.name))
    if quantized is None or decoder.device.type == "cpu":
        return decoder.dtype.itemsize
    return quantized.nbytes / quantized.shape.numel()


def _forward_seconds(decoder: Decoder) -> Callable[[float], float]:
    """The time of one pass through a model, from its number of rows."""
    spec = decoder.spec
    speeds = _SPEEDS[decoder.device.type]

    dense = _size_of(decoder, SiteKind.LINEAR)
    sparse = _size_of(decoder, SiteKind.EXPERTS)
    active_fraction = max((r.top_k / r.num_experts for r in spec.routings), default=1.0)
    launch_seconds = spec.num_layers * speeds.layer_seconds
    num_active = dense.num_weights + sparse.num_weights * active_fraction
    seconds_per_row = 2 * num_active / speeds.flops_per_second

    def seconds(num_rows: float) -> float:
        touched_fraction = 1 - (1 - active_fraction) ** num_rows
        num_bytes = dense.num_bytes + sparse.num_bytes * touched_fraction
        read_seconds = num_bytes / speeds.bytes_per_second
        return float(launch_seconds + read_seconds + num_rows * seconds_per_row)

    return seconds
