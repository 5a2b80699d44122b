"""The forms in which a weight may be stored: one class for each, behind `WeightFormat`."""

from .base import WeightFormat
from .dense import DenseWeight
from .per_expert import PerExpertWeight

__all__ = ["DenseWeight", "PerExpertWeight", "WeightFormat"]
