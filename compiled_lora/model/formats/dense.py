"""The plain format: a weight's values, as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..shard import ShardRule
from .base import WeightFormat


@dataclass(frozen=True, eq=False)
class DenseWeight(WeightFormat):
    """A weight in one tensor."""

    values: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def tensors(self) -> dict[str, Tensor]:
        return {"values": self.values}

    def dequantize(self, expert: int | None = None) -> Tensor:
        return self.values if expert is None else self.values[expert]

    def shard(self, rule: ShardRule, rank: int) -> "DenseWeight":
        return DenseWeight(rule.cut(self.values, rank))
