"""A quantised weight that is not in memory yet, and is made one matrix at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ...errors import ConfigError
from ..shard import ShardRule
from .base import WeightFormat
from .quantized import QuantizedWeight
from .schemes import SavedTensors, Scheme, Unpacked

_META: Final = torch.device("meta")


class Matrix(Protocol):
    """Where the quantised values of one linear, or of one expert's, come from."""

    @property
    def scheme(self) -> Scheme: ...

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and inputs."""

    def unpack(self, device: torch.device) -> Unpacked:
        """On the meta device, it reads no weights."""


class SavedMatrix(NamedTuple):
    """One that a checkpoint has quantised."""

    scheme: Scheme
    shape: tuple[int, int]
    saved: SavedTensors

    def unpack(self, device: torch.device) -> Unpacked:
        return self.scheme.unpack(self.saved, device)


class SelectedRows(NamedTuple):
    """Some of another's outputs, in any order."""

    whole: Matrix
    rows: Tensor

    @property
    def scheme(self) -> Scheme:
        return self.whole.scheme

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.whole.shape[1]

    def unpack(self, device: torch.device) -> Unpacked:
        return self.whole.unpack(device).select_rows(self.rows)


class DenseMatrix(NamedTuple):
    """One that a checkpoint has in floating point, and that is quantised as it loads."""

    scheme: Scheme
    shape: tuple[int, int]
    weight: WeightFormat
    expert: int | None
    is_transposed: bool

    def unpack(self, device: torch.device) -> Unpacked:
        if device == _META:
            return self.scheme.quantize(torch.empty(self.shape, dtype=torch.float32, device=_META))
        values = self.weight.dequantize(self.expert).to(device).float()
        return self.scheme.quantize(values.T.contiguous() if self.is_transposed else values)


class RandomMatrix(NamedTuple):
    """A dummy one. It has its own seed, so it is the same whenever and wherever it is made."""

    scheme: Scheme
    shape: tuple[int, int]
    deviation: float
    seed: int

    def unpack(self, device: torch.device) -> Unpacked:
        values = torch.empty(self.shape, dtype=torch.float32, device=device)
        if device != _META:
            values.normal_(
                0, self.deviation, generator=torch.Generator(device).manual_seed(self.seed)
            )
        return self.scheme.quantize(values)


@dataclass(frozen=True, eq=False)
class LazyWeight(WeightFormat):
    """Makes a `QuantizedWeight`. Only one matrix at a time is ever unpacked."""

    name: str
    """The parameter's, for messages."""
    matrices: Sequence[Sequence[Matrix]]
    """For each expert, or just once for a linear: those whose outputs it has end to end."""
    device: torch.device
    has_experts: bool = False
    is_transposed: bool = False
    rule: ShardRule | None = None
    rank: int = 0

    @property
    def scheme(self) -> Scheme:
        return self.matrices[0][0].scheme

    @property
    def shape(self) -> torch.Size:
        if self.rule:
            return self._without_values.shape
        outputs = sum(matrix.shape[0] for matrix in self.matrices[0])
        inputs = self.matrices[0][0].shape[1]
        features = (inputs, outputs) if self.is_transposed else (outputs, inputs)
        return torch.Size((len(self.matrices), *features) if self.has_experts else features)

    @property
    def nbytes(self) -> int:
        """Once it is loaded."""
        return self._without_values.nbytes

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def shard(self, rule: ShardRule, rank: int) -> Self:
        return dataclasses.replace(self, rule=rule, rank=rank)

    def dequantize(self, expert: int | None = None) -> Tensor:
        if self.has_experts and expert is None:
            return torch.stack([self.dequantize(index) for index in range(len(self.matrices))])
        return self._load_one(expert or 0, self.device).dequantize()

    def load(self) -> QuantizedWeight:
        if self.device == _META:
            return self._without_values
        return self._stacked([self._load_one(i, self.device) for i in range(len(self.matrices))])

    @functools.cached_property
    def _without_values(self) -> QuantizedWeight:
        return self._stacked([self._load_one(0, _META)] * len(self.matrices))

    def _stacked(self, weights: list[QuantizedWeight]) -> QuantizedWeight:
        try:
            return QuantizedWeight.stack(weights) if self.has_experts else weights[0]
        except ConfigError as error:
            raise self._refusal(error) from error

    def _load_one(self, index: int, device: torch.device) -> QuantizedWeight:
        """It is quantised whole and then divided, so its values do not depend on the ranks."""
        try:
            parts = [matrix.unpack(device).pack() for matrix in self.matrices[index]]
            weight = parts[0] if len(parts) == 1 else QuantizedWeight.concatenate(parts)
            if self.is_transposed:
                weight = weight.transposed()
            return weight.shard(self.rule, self.rank) if self.rule else weight
        except ConfigError as error:
            raise self._refusal(error) from error

    def _refusal(self, cause: ConfigError) -> ConfigError:
        return ConfigError(f"cannot load {self.name} in {self.scheme.name}: {cause}", cause.param)
