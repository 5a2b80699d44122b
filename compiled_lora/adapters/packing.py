"""Lays an adapter out as rank tiles in one buffer, which a single copy puts in the pool."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.layout import TILE_RANK, tile_count
from ..step import Adapter, Upload
from ..targets import Site
from .deltas import Change, Deltas, Factor

TABLE_COLUMNS: Final = 4
"""Where a tile's A, B, gain and bias start."""


class Block(NamedTuple):
    """A tensor in an adapter's buffer."""

    start: int
    shape: tuple[int, ...]
    is_ids: bool = False

    def view(self, values: Tensor) -> Tensor:
        rest = values[self.start :]
        return (rest.view(torch.int32) if self.is_ids else rest)[: math.prod(self.shape)].view(
            self.shape
        )


class Layout(NamedTuple):
    starts: NDArray[np.int64]
    """[tiles, sites, TABLE_COLUMNS], counted from the buffer's start; -1 where there is none."""
    blocks: Mapping[str, Block]


def packed_size(sites: Sequence[Site], rank: int) -> int:
    """Elements that a plain adapter of this rank on all of these sites takes."""
    shapes = [site.weight.shape for site in sites if site.weight.dim() > 1]
    return tile_count(rank) * TILE_RANK * sum(s[:-2].numel() * (s[-2] + s[-1]) for s in shapes)


def blank_adapter(sites: Sequence[Site], dtype: torch.dtype) -> Upload:
    """One tile of zeros that serves every linear: start-up runs with it."""
    shapes = [site.weight.shape for site in sites]
    size = TILE_RANK * max(shape[:-2].numel() * max(shape[-2:]) for shape in shapes)
    starts = np.full((1, len(sites), TABLE_COLUMNS), -1)
    starts[..., :2] = 0
    return Upload(Adapter(b"", size, 1, Layout(starts, {})), 0, torch.zeros(size, dtype=dtype))


class Packer:
    """Plans the layout first, so that its size can be refused before it is allocated."""

    def __init__(self, deltas: Deltas, sites: Sequence[Site], dtype: torch.dtype) -> None:
        self.size = 0
        self._itemsize = dtype.itemsize
        self._copies: list[tuple[Block, Tensor]] = []
        self._tiles: list[tuple[Block | None, Block, list[tuple[int, Factor]]]] = []
        self._names: dict[int, str] = {}
        self._shared_a: dict[int, Block] = {}
        rows = {i: self._plan_site(sites[i], deltas.changes[i]) for i in sorted(deltas.changes)}
        starts = np.full((max(map(len, rows.values()), default=1), len(sites), TABLE_COLUMNS), -1)
        for index, own in rows.items():
            starts[: len(own), index] = own
        # Ids go last, since their bits may look like NaN.
        ordered = sorted(deltas.blocks.items(), key=lambda item: not item[1].is_floating_point())
        self.layout = Layout(starts, {name: self._plan_copy(name, t) for name, t in ordered})
        self.size = max(self.size, TILE_RANK)

    def fill(self, values: Tensor) -> None:
        """`values` holds zeros, which pad ranks to whole tiles. Each scale goes into its B."""
        for block, tensor in self._copies:
            block.view(values).copy_(tensor)
        for a_block, b_block, factors in self._tiles:
            a_tiles, b_tiles = a_block.view(values) if a_block else None, b_block.view(values)
            for first, (a, b, scale, rows, expert) in factors:
                experts = expert if expert is not None else slice(None) if a.dim() == 3 else 0
                for tile, rank in enumerate(range(0, a.shape[-2], TILE_RANK), first):
                    width = min(TILE_RANK, a.shape[-2] - rank)
                    if a_tiles is not None:
                        a_tiles[tile, experts, :width] = a.narrow(-2, rank, width)
                    source, target = b.narrow(-1, rank, width), b_tiles[tile, experts, rows, :width]
                    # In the narrower of two types, the product would be rounded twice.
                    source = source if source.dtype == target.dtype else source.float()
                    torch.mul(source, scale, out=target)

    def non_finite(self, values: Tensor) -> str | None:
        """The name of a part that holds NaN or infinity, if any does."""
        ids = [block.start for block in self.layout.blocks.values() if block.is_ids]
        numbers = values[: min(ids, default=None)]
        if all(extreme.isfinite() for extreme in numbers.aminmax()):
            return None
        first = int(numbers.isfinite().byte().argmin())
        return self._names[max(start for start in self._names if start <= first)]

    def _plan_site(self, site: Site, change: Change) -> NDArray[np.int64]:
        used: Counter[int | None] = Counter()
        factors = []
        # One expert's factors come after those that cover them all.
        for factor in sorted(change.factors, key=lambda factor: factor.expert is not None):
            factors.append(
                (used[None] + (0 if factor.expert is None else used[factor.expert]), factor)
            )
            used[factor.expert] += tile_count(factor.a.shape[-2])
        tiles = used.pop(None, 0) + max(used.values(), default=0)
        starts = np.full((max(tiles, 1), TABLE_COLUMNS), -1)
        if factors:
            experts, (outputs, inputs) = site.weight.shape[:-2].numel(), site.weight.shape[-2:]
            # Two halves of one parameter may have the same A, and then keep one copy.
            shared = self._shared_a.get(id(factors[0][1].a)) if len(factors) == 1 else None
            a = shared or self._reserve(site.name, (tiles, experts, TILE_RANK, inputs))
            b = self._reserve(site.name, (tiles, experts, outputs, TILE_RANK))
            if len(factors) == 1:
                self._shared_a[id(factors[0][1].a)] = a
            self._tiles.append((None if shared else a, b, factors))
            for column, block in enumerate((a, b)):
                starts[:, column] = block.start + np.arange(tiles) * math.prod(block.shape[1:])
        for column, vector in ((2, change.gain), (3, change.bias)):
            if vector is not None:
                # The ops apply vectors after all of a row's tiles, so the first may carry them.
                starts[0, column] = self._plan_copy(site.name, vector).start
        return starts

    def _plan_copy(self, name: str, tensor: Tensor) -> Block:
        block = self._reserve(name, tuple(tensor.shape), is_ids=not tensor.is_floating_point())
        self._copies.append((block, tensor))
        return block

    def _reserve(self, name: str, shape: tuple[int, ...], *, is_ids: bool = False) -> Block:
        block, self._names[self.size] = Block(self.size, shape, is_ids), name
        length = math.prod(shape) * (4 // self._itemsize if is_ids else 1)
        self.size += tile_count(length) * TILE_RANK
        return block
