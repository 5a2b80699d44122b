"""Estimates a step's time from the model's size, to judge whether drafting pays."""

from collections.abc import Callable
from typing import NamedTuple

from ..model.decoder import Decoder
from ..scheduling.draft_policy import StepSeconds


class _Speeds(NamedTuple):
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


def step_seconds(target: Decoder, draft: Decoder | None) -> StepSeconds:
    verify, guess = _pass_seconds(target), _pass_seconds(draft) if draft else lambda _: 0.0
    waits = _SPEEDS[target.device.type].wait_seconds * (2 if draft else 1)

    def seconds(sequences: int, drafts: int, depth: int) -> float:
        return verify(sequences + drafts) + (depth and waits + depth * guess(drafts / depth))

    return seconds


def _pass_seconds(decoder: Decoder) -> Callable[[float], float]:
    speeds, targets = _SPEEDS[decoder.device.type], decoder.targets
    weights = {*decoder.model.parameters()} - {targets.embedding.weight} | {targets.head.weight}
    dense, sparse = (sum(w.numel() for w in weights if w.dim() == rank) for rank in (2, 3))
    share = max((chosen / experts for experts, chosen in decoder.routing), default=1.0)
    fixed = decoder.model.config.num_hidden_layers * speeds.layer_seconds
    read = decoder.dtype.itemsize / speeds.bytes_per_second
    row = 2 * (dense + sparse * share) / speeds.flops_per_second

    def seconds(rows: float) -> float:
        touched = 1 - (1 - share) ** rows
        return float(fixed + (dense + sparse * touched) * read + rows * row)

    return seconds
