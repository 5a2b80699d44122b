"""Checks a parameter that an adapter has saved whole, for the text model and the tower alike."""

from ...model.targets import AdapterTargets
from .deltas import differing_rows
from .keys import EQUALS_BASE, MatchReport, SavedTensor


def changes_parameter(
    name: str, saved: SavedTensor, targets: AdapterTargets, report: MatchReport
) -> bool:
    """Whether it fits the model's parameter, and has other values. If not, `report` says why."""
    base = targets.parameters.get(name)
    if base is None:
        report.add_unmatched(saved)
        return False
    if not report.check_shape(saved, *base.shape):
        return False
    if not len(differing_rows(saved.tensor, targets.values(name))):
        report.destinations[saved.key] = EQUALS_BASE
        return False
    return True
