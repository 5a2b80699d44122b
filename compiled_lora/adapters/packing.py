"""Lays an adapter out as rank tiles in one buffer, which a single copy puts in the pool."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..ops.layout import TILE_RANK, tile_count
from ..step import Adapter
from .matching import Delta


class Packed(NamedTuple):
    values: Tensor
    starts: NDArray[np.int64]
    """[tiles, linears, 2]: where each A and B tile starts in `values`; -1 if there is none."""


def packed_size(linears: Mapping[str, Tensor], rank: int) -> int:
    """Elements that an adapter of this rank on all these linears takes."""
    return tile_count(rank) * TILE_RANK * sum(sum(weight.shape) for weight in linears.values())


def pack(deltas: Mapping[str, Delta], linears: Mapping[str, Tensor], reasons: list[str]) -> Adapter:
    """Ranks are padded with zeros to whole tiles, and each scale is multiplied into its B."""
    example = next(iter(linears.values()))
    size = sum(packed_size({name: linears[name]}, len(a)) for name, (a, _, _) in deltas.items())
    tiles = max(tile_count(len(delta.a)) for delta in deltas.values())
    values = torch.empty(size, dtype=example.dtype, pin_memory=example.is_cuda)
    starts = np.full((tiles, len(linears), 2), -1, dtype=np.int64)
    used, non_finite = 0, []
    for column, name in enumerate(linears):
        if name not in deltas:
            continue
        a, b, scale = deltas[name]
        count, padding, begin = tile_count(len(a)), -len(a) % TILE_RANK, used
        a_tiles = F.pad(a, (0, 0, 0, padding)).unflatten(0, (count, TILE_RANK))
        b_tiles = F.pad(b.float() * scale, (0, padding)).unflatten(1, (count, TILE_RANK))
        for part, source in enumerate((a_tiles, b_tiles.transpose(0, 1))):
            values[used : used + source.numel()].view(source.shape).copy_(source)
            starts[:count, column, part] = used + np.arange(count) * source[0].numel()
            used += source.numel()
        if not values[begin:used].abs().max().isfinite():
            non_finite.append(name)
    if non_finite:
        reasons.append(
            f"it has linears whose weights are NaN or infinite in {values.dtype} "
            f"({len(non_finite)}), such as {non_finite[0]}"
        )
    digest = hashlib.sha256(starts.data)
    digest.update(values.view(torch.uint8).numpy().data)
    return Adapter(digest.digest(), size, tiles, Packed(values, starts))


def blank_adapter(linears: Mapping[str, Tensor]) -> Adapter:
    """One tile of zeros that serves every linear: start-up runs with it."""
    example = next(iter(linears.values()))
    size = TILE_RANK * max(max(weight.shape) for weight in linears.values())
    starts = np.zeros((1, len(linears), 2), dtype=np.int64)
    return Adapter(b"", size, 1, Packed(torch.zeros(size, dtype=example.dtype), starts))
