"""Lays an adapter out as rank tiles in one buffer, which a single copy puts in the pool."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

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

_ELEMENTS_CHECKED_AT_ONCE = 2**22

_Starts: TypeAlias = dict[TileColumn, Sequence[int]]
"""Where each part that a site has starts, for each of its tiles."""


def unpack(packed: PackedTensor, values: Tensor) -> Tensor:
    """A view of one tensor in an adapter's buffer."""
    rest = values[packed.start :]
    if packed.is_token_ids:
        rest = rest.view(torch.int32)
    return rest[: math.prod(packed.shape)].view(packed.shape)


def packed_size(sites: Sequence[Site], embedding: Site, rank: int) -> int:
    """Elements that an adapter of this rank takes on all of these, with DoRA's gains and biases."""
    gemms = [site for site in (*sites, embedding) if site.kind is not SiteKind.NORM]
    per_rank = sum(site.num_experts * (site.in_features + site.out_features) for site in gemms)
    vectors = [math.prod(site.output_shape) for site in sites] * 2 + [embedding.in_features]
    return (tile_count(rank) * per_rank + sum(map(tile_count, vectors))) * TILE_RANK


def packed_tower_size(shapes: Sequence[Sequence[int]], rank: int) -> int:
    """Likewise on a tower's matrices, each [outputs, inputs]."""
    lengths = (n for rows, columns in shapes for n in (rank * rows, rank * columns, rows, rows))
    return sum(map(tile_count, lengths)) * TILE_RANK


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

    number: int
    """Its place in the packer's `factors`."""
    first_tile: int


class _SiteTiles(NamedTuple):
    """Where one site's tiles go, and what fills them."""

    site: Site
    a_start: int | None
    """Of [tiles, experts, TILE_RANK, inputs]; None if another site has the same and fills it."""
    b_start: int
    """Of [tiles, experts, outputs, TILE_RANK]."""
    factors: Sequence[_TiledFactor]


class Packer:
    """Packs one adapter. It plans the layout first, so a size can be refused before allocation."""

    def __init__(self, deltas: Deltas, sites: Sequence[Site], dtype: torch.dtype) -> None:
        self.size = 0
        self.factors: list[Factor] = []
        self._itemsize = dtype.itemsize
        self._copies: dict[PackedTensor, Tensor] = {}
        self._tiles: list[_SiteTiles] = []
        self._names_by_start: dict[int, str] = {}
        self._a_by_identity: dict[int, PackedTensor] = {}

        starts = {i: self._plan_site(sites[i], deltas.sites[i]) for i in sorted(deltas.sites)}
        tile_table = _tile_table(starts, len(sites))
        weight, bias = self._plan_copies("its classifier", deltas.classifier or (None, None))
        lora = {name: self._plan_copies(name, own) for name, own in deltas.tower.lora.items()}
        replaced = {name: self._plan_copy(name, own) for name, own in deltas.tower.replaced.items()}
        # Token ids go last, since their bits may look like NaN.
        tensors = deltas.vocabulary.tensors()
        names = sorted(tensors, key=lambda name: not tensors[name].is_floating_point())
        vocabulary = {name: self._plan_copy(name, tensors[name]) for name in names}
        self.layout = AdapterLayout(tile_table, vocabulary, weight, bias, lora, replaced)
        self.size = max(self.size, TILE_RANK)

    @property
    def has_only_factors(self) -> bool:
        return not self._copies

    def with_factors(self, factors: list[Factor]) -> Self:
        """A packer of the same layout, for factors that differ from these only in their values."""
        packer = copy.copy(self)
        packer.factors = factors
        return packer

    def fill(self, values: Tensor) -> None:
        """Write the adapter into a buffer of zeros, which pad its ranks to whole tiles."""
        copy_all(self._copies_into(values), values.device)

    def find_non_finite(self, values: Tensor) -> str | None:
        """The name of a part that holds NaN or infinity, if any does."""
        ids = [packed.start for packed in self.layout.vocabulary.values() if packed.is_token_ids]
        numbers = values[: min(ids, default=None)]
        if numbers.is_cpu:
            is_finite = all(parallel_map(_is_finite, numbers.split(_ELEMENTS_CHECKED_AT_ONCE)))
        else:
            is_finite = _is_finite(numbers)
        if is_finite:
            return None
        first = int(numbers.isfinite().byte().argmin())
        return self._names_by_start[max(at for at in self._names_by_start if at <= first)]

    def _copies_into(self, values: Tensor) -> Iterator[Copy]:
        for packed, tensor in self._copies.items():
            yield Copy(tensor, unpack(packed, values))
        for tiles in self._tiles:
            for number, first_tile in tiles.factors:
                yield from _tile_copies(self.factors[number], first_tile, tiles, values)

    def _plan_site(self, site: Site, delta: SiteDelta) -> _Starts:
        """Reserve room for one site."""
        factors, num_tiles = _assign_tiles(delta.factors, len(self.factors))
        self.factors += delta.factors
        starts: _Starts = {}
        if factors:
            # Two halves of one parameter may have the same A, and then keep one copy.
            identity = id(delta.factors[0].a)
            shared_a = self._a_by_identity.get(identity) if len(factors) == 1 else None
            leading = (num_tiles, site.num_experts)
            a = shared_a or self._reserve(site.name, (*leading, TILE_RANK, site.in_features))
            b = self._reserve(site.name, (*leading, site.out_features, TILE_RANK))
            if len(factors) == 1:
                self._a_by_identity[identity] = a
            self._tiles.append(_SiteTiles(site, None if shared_a else a.start, b.start, factors))
            for column, packed in ((TileColumn.A, a), (TileColumn.B, b)):
                stride = math.prod(packed.shape[1:])
                starts[column] = range(packed.start, packed.start + num_tiles * stride, stride)
        for column, vector in ((TileColumn.GAIN, delta.gain), (TileColumn.BIAS, delta.bias)):
            if vector is not None:
                # The ops apply vectors after all of a row's tiles, so the first may carry them.
                starts[column] = [self._plan_copy(site.name, vector).start]
        return starts

    def _plan_copies(
        self, name: str, tensors: Iterable[Tensor | None]
    ) -> tuple[PackedTensor | None, ...]:
        return tuple(None if each is None else self._plan_copy(name, each) for each in tensors)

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


def _tile_table(by_site: Mapping[int, _Starts], num_sites: int) -> NDArray[np.int64]:
    num_tiles = max((len(own) for site in by_site.values() for own in site.values()), default=1)
    table = np.full((num_tiles, num_sites, len(TileColumn)), -1)
    for index, by_column in by_site.items():
        for column, starts in by_column.items():
            for tile, start in enumerate(starts):
                table[tile, index, column] = start
    return table


def _assign_tiles(factors: Sequence[Factor], first_number: int) -> tuple[list[_TiledFactor], int]:
    """Each factor's first tile, and the tiles in all. One expert's follow those for all experts."""
    tiled = []
    num_common = 0
    num_by_expert: Counter[int] = Counter()
    numbered = enumerate(factors, first_number)
    for number, factor in sorted(numbered, key=lambda each: each[1].expert is not None):
        if factor.expert is None:
            tiled.append(_TiledFactor(number, num_common))
            num_common += tile_count(factor.rank)
        else:
            tiled.append(_TiledFactor(number, num_common + num_by_expert[factor.expert]))
            num_by_expert[factor.expert] += tile_count(factor.rank)
    return tiled, num_common + max(num_by_expert.values(), default=0)


def _tile_copies(
    factor: Factor, first_tile: int, tiles: _SiteTiles, values: Tensor
) -> Iterator[Copy]:
    """Cut a factor into tiles. Its scale goes into B."""
    site = tiles.site
    a_size = TILE_RANK * site.in_features
    b_size = site.out_features * TILE_RANK
    a_strides = [a_size, site.in_features, 1][-factor.a.dim() :]
    b_strides = [b_size, TILE_RANK, 1][-factor.b.dim() :]
    b_start = tiles.b_start + (factor.outputs.start or 0) * TILE_RANK
    for tile, a, b in _runs_of_tiles(factor):
        index = (first_tile + tile) * site.num_experts + (factor.expert or 0)
        if tiles.a_start is not None:
            strides = (site.num_experts * a_size, *a_strides)
            yield Copy(a, _place_for(a, values, tiles.a_start + index * a_size, strides))
        strides = (site.num_experts * b_size, *b_strides)
        yield Copy(b, _place_for(b, values, b_start + index * b_size, strides), factor.scale)


def _place_for(source: Tensor, values: Tensor, start: int, strides: Sequence[int]) -> Tensor:
    """A view with the source's shape, in one call where indexing takes several."""
    return values.as_strided(
        source.shape, strides[-source.dim() :], values.storage_offset() + start
    )


def _runs_of_tiles(factor: Factor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A first tile, with A and B from there on: all whole tiles, on a leading axis, and the rest.

    So a higher rank takes no more copies.
    """
    if factor.rank <= TILE_RANK:
        yield 0, factor.a, factor.b
        return
    num_whole, num_left = divmod(factor.rank, TILE_RANK)
    a, last_a = factor.a.split([num_whole * TILE_RANK, num_left], -2)
    b, last_b = factor.b.split([num_whole * TILE_RANK, num_left], -1)
    by_tile = (num_whole, TILE_RANK)
    yield 0, a.unflatten(-2, by_tile).movedim(-3, 0), b.unflatten(-1, by_tile).movedim(-2, 0)
    if num_left:
        yield num_whole, last_a, last_b


def _is_finite(numbers: Tensor) -> bool:
    """A sum is the quickest test. Only one that fails may have overflowed, and needs a mask."""
    return math.isfinite(numbers.sum()) or bool(numbers.isfinite().all())
