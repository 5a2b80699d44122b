"""Lays an adapter out as rank tiles in one buffer, which a single copy puts in the pool."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...model.spec import Site, SiteKind
from ...ops.layout import TILE_RANK, TileColumn, tile_count
from ...utils.parallel import parallel_map
from ..adapter import Adapter, AdapterLayout, PackedTensor, Placement, Upload
from ..peft.deltas import Deltas, Factor, SiteDelta
from .copies import Copy, copy_all

_ELEMENTS_CHECKED_AT_ONCE = 2**20


def unpack(packed: PackedTensor, values: Tensor) -> Tensor:
    """A view of one tensor in an adapter's buffer."""
    length = math.prod(packed.shape)
    if packed.is_token_ids:
        return values[packed.start :].view(torch.int32)[:length].view(packed.shape)
    return values[packed.start : packed.start + length].view(packed.shape)


def packed_size(sites: Sequence[Site], embedding: Site, rank: int) -> int:
    """Elements that an adapter of this rank takes on all of these, with DoRA's gains and biases."""
    gemms = [site for site in (*sites, embedding) if site.kind is not SiteKind.NORM]
    per_rank = sum(site.num_experts * (site.in_features + site.out_features) for site in gemms)
    vectors = [math.prod(site.output_shape) for site in sites] * 2 + [embedding.in_features]
    return (tile_count(rank) * per_rank + sum(map(tile_count, vectors))) * TILE_RANK


def blank_adapter(sites: Sequence[Site], dtype: torch.dtype) -> Upload:
    """One tile of zeros that serves every site: start-up runs with it."""
    widest = max(site.num_experts * max(site.in_features, site.out_features) for site in sites)
    tile_table = np.full((1, len(sites), len(TileColumn)), -1)
    tile_table[..., [TileColumn.A, TileColumn.B]] = 0
    adapter = Adapter(
        b"", size=TILE_RANK * widest, num_tiles=1, layout=AdapterLayout(tile_table, {})
    )
    return Upload(Placement(adapter, 0), torch.zeros(adapter.size, dtype=dtype))


class _TiledFactor(NamedTuple):
    """A factor, and the first of its site's tiles that it fills."""

    factor: Factor
    first_tile: int


class _SiteTiles(NamedTuple):
    """Where one site's tiles go, and what fills them."""

    a: PackedTensor | None
    """[tiles, experts, TILE_RANK, inputs]; None if another site has the same and fills it."""
    b: PackedTensor
    """[tiles, experts, outputs, TILE_RANK]."""
    factors: Sequence[_TiledFactor]


class Packer:
    """Packs one adapter. It plans the layout first, so a size can be refused before allocation."""

    def __init__(self, deltas: Deltas, sites: Sequence[Site], dtype: torch.dtype) -> None:
        self.size = 0
        self._itemsize = dtype.itemsize
        self._copies: dict[PackedTensor, Tensor] = {}
        self._tiles: list[_SiteTiles] = []
        self._names_by_start: dict[int, str] = {}
        self._a_by_identity: dict[int, PackedTensor] = {}

        tables = {i: self._plan_site(sites[i], deltas.sites[i]) for i in sorted(deltas.sites)}
        num_tiles = max(map(len, tables.values()), default=1)
        tile_table = np.full((num_tiles, len(sites), len(TileColumn)), -1)
        for index, table in tables.items():
            tile_table[: len(table), index] = table
        # Token ids go last, since their bits may look like NaN.
        tensors = deltas.vocabulary.tensors()
        names = sorted(tensors, key=lambda name: not tensors[name].is_floating_point())
        self.layout = AdapterLayout(tile_table, {n: self._plan_copy(n, tensors[n]) for n in names})
        self.size = max(self.size, TILE_RANK)

    def fill(self, values: Tensor) -> None:
        """Write the adapter into a buffer of zeros, which pad its ranks to whole tiles."""
        copy_all(self._copies_into(values), values.device)

    def find_non_finite(self, values: Tensor) -> str | None:
        """The name of a part that holds NaN or infinity, if any does."""
        ids = [packed.start for packed in self.layout.vocabulary.values() if packed.is_token_ids]
        numbers = values[: min(ids, default=None)]
        if _is_finite(numbers):
            return None
        first = int(numbers.isfinite().byte().argmin())
        return self._names_by_start[max(at for at in self._names_by_start if at <= first)]

    def _copies_into(self, values: Tensor) -> Iterator[Copy]:
        for packed, tensor in self._copies.items():
            yield Copy(tensor, unpack(packed, values))
        for site in self._tiles:
            a_tiles = unpack(site.a, values) if site.a else None
            b_tiles = unpack(site.b, values)
            for factor, first_tile in site.factors:
                yield from _tile_copies(factor, first_tile, a_tiles, b_tiles)

    def _plan_site(self, site: Site, delta: SiteDelta) -> NDArray[np.int64]:
        """Reserve room for one site. Returns its tile table."""
        factors, num_tiles = _assign_tiles(delta.factors)
        table = np.full((max(num_tiles, 1), len(TileColumn)), -1)
        if factors:
            # Two halves of one parameter may have the same A, and then keep one copy.
            identity = id(factors[0].factor.a)
            shared_a = self._a_by_identity.get(identity) if len(factors) == 1 else None
            leading = (num_tiles, site.num_experts)
            a = shared_a or self._reserve(site.name, (*leading, TILE_RANK, site.in_features))
            b = self._reserve(site.name, (*leading, site.out_features, TILE_RANK))
            if len(factors) == 1:
                self._a_by_identity[identity] = a
            self._tiles.append(_SiteTiles(None if shared_a else a, b, factors))
            for column, packed in ((TileColumn.A, a), (TileColumn.B, b)):
                table[:, column] = packed.start + np.arange(num_tiles) * math.prod(packed.shape[1:])
        for column, vector in ((TileColumn.GAIN, delta.gain), (TileColumn.BIAS, delta.bias)):
            if vector is not None:
                # The ops apply vectors after all of a row's tiles, so the first may carry them.
                table[0, column] = self._plan_copy(site.name, vector).start
        return table

    def _plan_copy(self, name: str, tensor: Tensor) -> PackedTensor:
        is_token_ids = not tensor.is_floating_point()
        packed = self._reserve(name, tuple(tensor.shape), is_token_ids=is_token_ids)
        self._copies[packed] = tensor
        return packed

    def _reserve(
        self, name: str, shape: tuple[int, ...], *, is_token_ids: bool = False
    ) -> PackedTensor:
        packed = PackedTensor(self.size, shape, is_token_ids)
        self._names_by_start[self.size] = name
        length = math.prod(shape) * (torch.int32.itemsize // self._itemsize if is_token_ids else 1)
        self.size += tile_count(length) * TILE_RANK
        return packed


def _assign_tiles(factors: Sequence[Factor]) -> tuple[list[_TiledFactor], int]:
    """Each factor's first tile, and the tiles in all. One expert's follow those for all experts."""
    tiled = []
    num_common = 0
    num_by_expert: Counter[int] = Counter()
    for factor in sorted(factors, key=lambda factor: factor.expert is not None):
        if factor.expert is None:
            tiled.append(_TiledFactor(factor, num_common))
            num_common += tile_count(factor.rank)
        else:
            tiled.append(_TiledFactor(factor, num_common + num_by_expert[factor.expert]))
            num_by_expert[factor.expert] += tile_count(factor.rank)
    return tiled, num_common + max(num_by_expert.values(), default=0)


def _tile_copies(
    factor: Factor, first_tile: int, a_tiles: Tensor | None, b_tiles: Tensor
) -> Iterator[Copy]:
    """Cut a factor into tiles. Its scale goes into B."""
    experts = slice(None) if factor.a.dim() == 3 else factor.expert or 0
    parts = zip(_by_tile(factor.a, -2), _by_tile(factor.b, -1), strict=True)
    for tile, (a, b) in enumerate(parts, first_tile):
        width = b.shape[-1]
        if a_tiles is not None:
            yield Copy(a, a_tiles[tile, experts, :width])
        yield Copy(b, b_tiles[tile, experts, factor.outputs, :width], factor.scale)


def _by_tile(tensor: Tensor, rank_axis: int) -> Sequence[Tensor]:
    is_one_tile = tensor.shape[rank_axis] <= TILE_RANK
    return [tensor] if is_one_tile else tensor.split(TILE_RANK, rank_axis)


def _is_finite(numbers: Tensor) -> bool:
    """Goes by the extremes, which any NaN becomes, and so makes no mask."""
    if numbers.is_cpu:
        extremes = parallel_map(torch.aminmax, numbers.split(_ELEMENTS_CHECKED_AT_ONCE))
    else:
        extremes = [numbers.aminmax()]
    return all(math.isfinite(extreme) for pair in extremes for extreme in pair)
