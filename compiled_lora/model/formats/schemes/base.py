"""What a scheme reads, what it gives, and the steps that schemes have in common."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ....errors import ConfigError, UnsupportedModelError
from ..quantized import QuantizedWeight

FLOATS: Final = (torch.bfloat16, torch.float16, torch.float32)

TINY: Final = 1e-38
"""Keeps a group of zeros from being divided by zero."""

_SEARCHED_AT_ONCE: Final = 2**24
"""Bounds the memory of the indices, which are four times as wide as the codes."""

_IDLE: Final = {"weight_zero_point": 0, "weight_g_idx": -1}
"""Parts that early releases of compressed-tensors save even when unused, with their values."""


@dataclass(frozen=True, eq=False)
class SavedTensors:
    """The tensors in which a checkpoint stores one weight, by their part, such as `qzeros`."""

    module: str
    """Whose weight it is, as the files name it."""
    tensors: Mapping[str, Tensor]
    keys: Mapping[str, str]
    """Each part's whole name in the files."""

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def __getitem__(self, part: str) -> Tensor:
        if part not in self.tensors:
            raise ConfigError(f"it lacks {self.module}.{part}, which its config calls for")
        return self.tensors[part]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        return replace(self, tensors={**self.tensors, **tensors})

    def matrix(self, part: str, dtype: torch.dtype) -> tuple[int, int]:
        """The rows and columns of a part, which must be a matrix of this dtype."""
        if self[part].dim() != 2:
            raise self.contradiction(part, f"has the shape {list(self[part].shape)}", "a matrix")
        rows, columns = self[part].shape
        self.expect(part, [dtype], (rows, columns))
        return rows, columns

    def expect(self, part: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> None:
        """Refuse a part that is missing, or that has none of these dtypes or shapes."""
        tensor = self[part]
        if tensor.dtype not in dtypes:
            raise self.contradiction(part, f"is {tensor.dtype}", " or ".join(map(str, dtypes)))
        if tuple(tensor.shape) not in map(tuple, shapes):
            found = f"has the shape {list(tensor.shape)}"
            raise self.contradiction(part, found, str(list(shapes[0])))

    def expect_only(self, *parts: str) -> None:
        """Refuse any other part, which would change the weight in a way that we do not know."""
        for part in sorted(self.tensors.keys() - parts):
            if part not in _IDLE or (self[part].float() != _IDLE[part]).any():
                raise ConfigError(f"it has {self.keys[part]}, which its config does not explain")

    def contradiction(self, part: str, found: str, expected: str) -> ConfigError:
        return ConfigError(f"{self.keys[part]} {found}, but its config calls for {expected}")


class Unpacked(NamedTuple):
    """A quantised matrix [N, K] between two layouts. The fields are `QuantizedWeight`'s."""

    codes: Tensor
    """FP8, or one 4-bit code in each uint8."""
    row_scales: Tensor | None = None
    group_scales: Tensor | None = None
    group_size: int = 1
    zeros: Tensor | None = None
    table: Sequence[float] | None = None
    group_index: Tensor | None = None
    """It stays on the host, where it is compared."""
    quantizes_inputs: bool = False

    def select_rows(self, rows: Tensor) -> "Unpacked":
        rows = rows.to(self.codes.device)

        def select(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[rows]

        return self._replace(
            codes=self.codes.view(torch.uint8)[rows].view(self.codes.dtype),
            row_scales=select(self.row_scales),
            group_scales=select(self.group_scales),
            zeros=select(self.zeros),
        )

    def pack(self) -> QuantizedWeight:
        if self.codes.is_floating_point():
            return QuantizedWeight.from_fp8(
                self.codes,
                self.row_scales,
                self.group_scales,
                self.group_size,
                self.quantizes_inputs,
            )
        assert self.group_scales is not None
        return QuantizedWeight.from_4bit(
            self.codes,
            self.group_scales,
            self.group_size,
            self.zeros,
            self.table,
            self.row_scales,
            self.group_index,
        )


class Scheme(ABC):
    """One way to store a matrix [outputs, inputs]. It names its tensors, and unpacks them."""

    @property
    @abstractmethod
    def name(self) -> str:
        """For messages."""

    @abstractmethod
    def check(self, saved: SavedTensors) -> tuple[int, int]:
        """Refuse tensors that are not this scheme's. Returns the matrix's outputs and inputs."""

    @abstractmethod
    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        """Read tensors that have been checked. It never waits for the device."""

    @abstractmethod
    def quantize(self, values: Tensor) -> Unpacked:
        """Round a float32 matrix to the nearest that this scheme can store."""

    def outputs_first(self, saved: SavedTensors, *, of_experts: bool) -> SavedTensors:
        """The tensors as `check` takes them, if they are of a parameter [..., inputs, outputs]."""
        if of_experts:
            raise UnsupportedModelError(
                f"{saved.module} has its inputs first, which is not supported in {self.name}"
            )
        return saved  # a packer treats GPT-2's Conv1D as any other linear


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def nibbles(packed: Tensor) -> Tensor:
    """The 4-bit codes of integers of any width, lowest first, along the last axis."""
    octets = packed.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def in_groups(values: Tensor, size: int) -> Tensor:
    """From [..., K] to [..., groups, size]. Zeros fill up the last group."""
    if padding := -values.shape[-1] % size:
        values = F.pad(values, (0, padding))
    return torch.unflatten(values, -1, (-1, size))


def from_exponents(exponents: Tensor) -> Tensor:
    """The powers of two that E8M0 bytes stand for."""
    return (exponents.view(torch.uint8).float() - 127).exp2()


def nearest_codes(values: Tensor, table: tuple[float, ...]) -> Tensor:
    """The index of each value's nearest entry in a table. A tie goes to the lower one."""
    bounds, order = _bounds_and_order(table, values.device)
    codes = [
        order.index_select(0, torch.bucketize(part, bounds, out_int32=True))
        for part in values.flatten().split(_SEARCHED_AT_ONCE)
    ]
    return torch.cat(codes).view(values.shape)


@functools.cache
def _bounds_and_order(table: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    order = sorted(range(len(table)), key=table.__getitem__)
    bounds = [(table[lower] + table[upper]) / 2 for lower, upper in itertools.pairwise(order)]
    return (
        torch.tensor(bounds, dtype=torch.float32, device=device),
        torch.tensor(order, dtype=torch.uint8, device=device),
    )
