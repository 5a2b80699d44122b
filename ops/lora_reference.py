"""Shrink and expand in plain PyTorch: one product for each tile, over all of the tile's rows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .gemm import isolated_linear, weight_first_linear
from .layout import TILE_RANK, LoRA, TileColumn


class TileUse(NamedTuple):
    """The rows that use a tile, and the columns of the shrink's output that they keep it in."""

    tile: int
    scale: float
    rows: slice | Tensor
    columns: slice


def base_outputs(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    out_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Each slice's x weight^T + bias, without adapters, by the vendor library's GEMM.

    Only a GPU's library has an `out_dtype` other than x's.
    """
    if out_dtype is None or out_dtype == x.dtype:
        return [_product(x, w, biases[s] if biases else None) for s, w in enumerate(weights)]
    products = [torch.mm(x, weight.T, out_dtype=out_dtype) for weight in weights]
    return [y.add_(biases[s]) if biases else y for s, y in enumerate(products)]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # For a few rows, MKL is up to twice as fast with the weight as its first operand.
    if x.is_cpu and x.dtype == torch.float32 and 2 <= len(x) <= 64:
        return weight_first_linear(x, weight, bias)
    return isolated_linear(x, weight, bias)


def linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], lora: LoRA | None
) -> list[Tensor]:
    """The PyTorch path of `fused_linear`."""
    outputs = base_outputs(x, weights, biases)
    if lora:
        add_lora(outputs, x, lora)
    return outputs


def add_lora(outputs: Sequence[Tensor], x: Tensor, lora: LoRA) -> None:
    """Add the adapters' delta to each slice's output."""
    uses = tile_uses(lora.spans, lora.scales)
    h = x.new_empty(len(x), lora.width)
    for out, table in zip(outputs, lora.tile_tables, strict=True):
        shrink_into(h, x, lora.a, table, uses)
        expand_into(out, h, lora.b, table, uses)


def tile_uses(spans: Tensor, scales: Tensor) -> Sequence[TileUse]:
    """Turn each row's span into each tile's rows."""
    return _tile_uses(spans.numpy().tobytes(), scales.numpy().tobytes())


@functools.lru_cache(2)
def _tile_uses(spans: bytes, scales: bytes) -> Sequence[TileUse]:
    """Cached by contents, since every linear of a step asks the same."""
    factors = np.frombuffer(scales, np.float32).tolist()
    bounds = np.frombuffer(spans, np.int32).reshape(-1, 2).astype(np.int64)
    first_tiles, end_tiles = bounds.T
    keys = first_tiles << 32 | end_tiles
    uses = []
    for key in np.unique(keys[first_tiles < end_tiles]):
        members = np.flatnonzero(keys == key)
        start, stop = int(members[0]), int(members[-1]) + 1
        rows = slice(start, stop) if stop - start == len(members) else torch.from_numpy(members)
        first_tile, end_tile = bounds[start].tolist()
        for j, tile in enumerate(range(first_tile, min(end_tile, len(factors)))):
            columns = slice(j * TILE_RANK, (j + 1) * TILE_RANK)
            uses.append(TileUse(tile, factors[tile], rows, columns))
    return uses


def shrink_into(
    h: Tensor, x: Tensor, a: Tensor, tile_table: Tensor, uses: Sequence[TileUse]
) -> None:
    """Fill the columns of h that each row uses, as `lora_shrink` defines them."""
    starts = tile_table.numpy()
    inputs = x.shape[1]
    for tile, scale, rows, columns in uses:
        start = int(starts[tile, TileColumn.A])
        if start >= 0:
            weight = a.as_strided((TILE_RANK, inputs), (inputs, 1), a.storage_offset() + start)
            product = isolated_linear(x[rows], weight)
            h[rows, columns] = product if scale == 1 else product * scale


def expand_into(
    y: Tensor, h: Tensor, b: Tensor, tile_table: Tensor, uses: Sequence[TileUse]
) -> None:
    """Add h B^T to y, and then apply the tiles' gains and biases."""
    starts = tile_table.numpy()
    shape = (TILE_RANK, y.shape[1])
    h = h.to(y.dtype)
    for tile, _, rows, columns in uses:
        start = int(starts[tile, TileColumn.B])
        if start >= 0:
            transposed = b.as_strided(shape, (1, b.shape[1]), b.storage_offset() + start)
            transposed = transposed.to(y.dtype)
            if isinstance(rows, slice):
                y[rows].addmm_(h[rows, columns], transposed)
            else:
                y.index_add_(0, rows, h[rows, columns] @ transposed)
    for tile, scale, rows, _ in uses:
        vector_starts = starts[tile, TileColumn.GAIN :].tolist()  # none in a table of two columns
        for column, start in enumerate(vector_starts, TileColumn.GAIN):
            if start >= 0:
                vector = b.view(-1)[start : start + y.shape[1]] * scale
                y[rows] += y[rows] * vector if column == TileColumn.GAIN else vector
