"""The format in which most checkpoints hold experts: a linear for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..shard import ShardRule
from .base import WeightFormat


@dataclass(frozen=True, eq=False)
class PerExpertWeight(WeightFormat):
    """An [experts, outputs, inputs] weight in many tensors, so that a shard reads only its own."""

    experts: Sequence[Sequence[Tensor]]
    """For each expert: its gate and its up linear, or its only one."""

    @property
    def shape(self) -> torch.Size:
        linears = self.experts[0]
        return torch.Size((len(self.experts), sum(map(len, linears)), *linears[0].shape[1:]))

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{expert}.{index}": linear
            for expert, linears in enumerate(self.experts)
            for index, linear in enumerate(linears)
        }

    def dequantize(self, expert: int | None = None) -> Tensor:
        if expert is None:
            return torch.cat(list(self.tensors().values())).view(self.shape)
        return torch.cat(list(self.experts[expert]))

    def shard(self, rule: ShardRule, rank: int) -> "PerExpertWeight":
        return PerExpertWeight([[rule.cut(t, rank) for t in linears] for linears in self.experts])
