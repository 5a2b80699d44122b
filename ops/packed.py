"""A quantised weight as the ops take it, whatever file it came from, and its values in PyTorch."""

from collections.abc import Sequence
from typing import Final, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

_T = TypeVar("_T")

FP8: Final = torch.float8_e4m3fn
FP8_MAX: Final = 448.0

MIN_ROW_SCALE: Final = 1e-12
"""Keeps a row of zeros from being divided by zero, when activations are quantised."""

STRIPE: Final = 128
"""Inputs whose 4-bit codes are packed together, and the largest group."""

MIN_GROUP_SIZE: Final = 16
DEFAULT_ZERO: Final = 8
"""The code that stands for 0 among integers that have no `zeros`."""

_CODES_PER_WORD: Final = 4


class PackedArguments(NamedTuple, Generic[_T]):
    """Like weights as an op's arguments, since a schema has no records.

    Each list has one tensor for each weight, or none.
    """

    codes: Sequence[_T]
    row_scales: Sequence[_T]
    group_scales: Sequence[_T]
    zeros: Sequence[_T]
    group_size: int
    table: Sequence[float]

    @classmethod
    def of(cls, weights: Sequence["Packed[_T]"]) -> "PackedArguments[_T]":
        return cls(
            [weight.codes for weight in weights],
            [weight.row_scales for weight in weights if weight.row_scales is not None],
            [weight.group_scales for weight in weights if weight.group_scales is not None],
            [weight.zeros for weight in weights if weight.zeros is not None],
            weights[0].group_size,
            list(weights[0].table),
        )

    def weights(self) -> list["Packed[_T]"]:
        """The inverse of `of`."""
        return [
            Packed(
                codes,
                self.row_scales[index] if self.row_scales else None,
                self.group_scales[index] if self.group_scales else None,
                self.zeros[index] if self.zeros else None,
                self.group_size,
                tuple(self.table),
            )
            for index, codes in enumerate(self.codes)
        ]


class Packed(NamedTuple, Generic[_T]):
    """A weight [N, K], or one for each expert: of tensors in an op, and of graph nodes in a pass.

        W[n, k] = level(code[n, k]) * group_scales[k // group_size, n] * row_scales[n]

    An FP8 code is its own level. A 4-bit code's is table[code], or without a table
    code - zeros[k // group_size, n]. All tensors are contiguous.
    """

    codes: _T
    """FP8 [..., N, K], or int16 from `pack_codes`."""
    row_scales: _T | None = None
    """float32 [..., N]."""
    group_scales: _T | None = None
    """[..., groups, N], in `scale_dtype`. 4-bit codes always have them."""
    zeros: _T | None = None
    """Like `group_scales`, in their dtype."""
    group_size: int = STRIPE
    """A power of two, from MIN_GROUP_SIZE to STRIPE. The last group may be shorter."""
    table: tuple[float, ...] = ()


def scale_dtype(saved: torch.dtype, group_size: int) -> torch.dtype:
    """The dtype in which to keep scales.

    Triton loads them ahead only if each thread takes four bytes, and large groups have too few.
    """
    return torch.float32 if group_size >= STRIPE // 2 else saved


def pack_codes(codes: Tensor) -> Tensor:
    """From 4-bit codes [..., K] to int16 words [..., K / 4], with K padded to whole stripes.

    Nibble i of a stripe's word j holds its code 32 i + j. A shift and a mask of two adjacent words
    then give two adjacent codes in one register, which is how tensor cores take them.
    """
    padded = F.pad(codes, (0, -codes.shape[-1] % STRIPE))
    first, second, third, fourth = padded.unflatten(-1, (-1, _CODES_PER_WORD, 32)).unbind(-2)
    low_and_high_bytes = torch.stack([first | second << 4, third | fourth << 4], dim=-1)
    return low_and_high_bytes.flatten(-3).view(torch.int16)


def unpack_codes(words: Tensor) -> Tensor:
    """The inverse of `pack_codes`, with its padding, as int16."""
    stripes = words.unflatten(-1, (-1, 32))
    nibbles = torch.stack([stripes >> 4 * index for index in range(_CODES_PER_WORD)], dim=-2)
    return nibbles.flatten(-3).bitwise_and_(15)


def dequantize(weight: Packed[Tensor], inputs: int) -> Tensor:
    """The weight's values, as float32 [..., N, inputs]."""
    if weight.codes.dtype == FP8:
        values = weight.codes.float()
    elif weight.table:
        table = torch.tensor(weight.table, dtype=torch.float32, device=weight.codes.device)
        codes = unpack_codes(weight.codes)
        values = table.index_select(0, codes.int().flatten()).view(codes.shape)
    else:
        values = unpack_codes(weight.codes).float()
        if weight.zeros is None:
            values -= DEFAULT_ZERO
    if weight.group_scales is not None:
        width = weight.group_scales.shape[-2] * weight.group_size
        if width > values.shape[-1]:
            values = F.pad(values, (0, width - values.shape[-1]))
        groups = values[..., :width].unflatten(-1, (-1, weight.group_size))
        if weight.zeros is not None:
            groups -= weight.zeros.mT[..., None]
        groups *= weight.group_scales.mT[..., None]
    if weight.row_scales is not None:
        values *= weight.row_scales[..., None]
    return values[..., :inputs]


def select_expert(weight: Packed[Tensor], expert: int) -> Packed[Tensor]:
    """One expert's weight, as views."""
    return Packed(*(item[expert] if isinstance(item, Tensor) else item for item in weight))  # type: ignore[arg-type]


def select_outputs(weight: Packed[Tensor], outputs: slice) -> Packed[Tensor]:
    """Some of the weight's rows, as views."""
    row_scales, group_scales, zeros = (
        None if tensor is None else tensor[..., outputs]
        for tensor in (weight.row_scales, weight.group_scales, weight.zeros)
    )
    codes = weight.codes[..., outputs, :]
    return Packed(codes, row_scales, group_scales, zeros, weight.group_size, weight.table)
