"""How tensor parallelism divides one tensor between the ranks."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..ops.layout import shard_start


class Shard(NamedTuple):
    """Each rank has `size` of every `length` entries along `dim`, which counts from the end."""

    dim: int
    length: int
    size: int
    num_copies: int = 1
    """Neighbouring ranks that have the same entries, as they do when KV heads are few."""

    @property
    def divides_inputs(self) -> bool:
        """Of a weight that is laid out as [..., outputs, inputs]."""
        return self.dim == -1

    def entries(self, rank: int) -> slice:
        """Which of every `length` entries are this rank's."""
        start = shard_start(rank // self.num_copies, self.size, self.length)
        return slice(start, start + self.size)

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        parts = whole.unflatten(self.dim, (-1, self.length))
        own: Tensor = parts.narrow(self.dim, self.entries(rank).start, self.size)
        return own.flatten(self.dim - 1, self.dim)

    def transposed(self) -> "Shard":
        """The same division, of the weight with its last two axes swapped."""
        return self._replace(dim=-2 if self.dim == -1 else -1)


class FirstRankOnly(NamedTuple):
    """A bias on outputs that the ranks add up, which only the first of them may add."""

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        return torch.zeros_like(whole) if rank else whole


ShardRule: TypeAlias = Shard | FirstRankOnly
