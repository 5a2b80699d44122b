"""What the loader, the decoder and the adapters may ask of a weight, however it is stored."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..shard import ShardRule


class WeightFormat(ABC):
    """One of the model's parameters, as the tensors that store it."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """That of its values."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """What stores it, by name. Compiled code takes these as inputs."""

    @abstractmethod
    def dequantize(self, expert: int | None = None) -> Tensor:
        """Its values in floating point, or just one expert's. The caller must not change them."""

    @abstractmethod
    def shard(self, rule: ShardRule, rank: int) -> "WeightFormat":
        """The part that one rank holds."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())
