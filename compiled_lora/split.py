"""How tensor parallelism divides one tensor between the ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from .ops.layout import shard_start


class Split(NamedTuple):
    """Each rank has `size` of every `length` entries along `dim`, which counts from the end."""

    dim: int
    length: int
    size: int
    copies: int = 1
    """Neighbouring ranks that have the same share, as they do when KV heads are few."""

    def share(self, rank: int) -> slice:
        start = shard_start(rank // self.copies, self.size, self.length)
        return slice(start, start + self.size)

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        parts = whole.unflatten(self.dim, (-1, self.length))
        own: Tensor = parts.narrow(self.dim, self.share(rank).start, self.size)
        return own.flatten(self.dim - 1, self.dim)


class Addend(NamedTuple):
    """A bias on outputs that the ranks add up, which only the first may add."""

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        return torch.zeros_like(whole) if rank else whole
