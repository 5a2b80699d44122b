"""Sizes and groups of arguments that the ops and their callers must agree on."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Final, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

_T = TypeVar("_T")

TILE_RANK: Final = 16
"""Width of a rank tile: the smallest inner dimension of a tensor-core product.

The kernels read it from here, where Triton's cache key does not see it.
"""

MAX_RANK: Final = 2048
"""Most ranks that one row can use, summed over its adapters. Bounds the shrink's output."""

MAX_STEP_TILES: Final = 2048
"""Most rank tiles in one step: 256 requests, each with its own adapter of rank 128."""

MAX_SLICES: Final = 3
"""Most weights in one fused linear."""

PAGE_SIZE: Final = 64
"""Tokens in a page of the KV cache."""

SEGMENT_TOKENS: Final = 128
"""Most query tokens in one prefill segment of `paged_attention`."""

MAX_HEAD_SIZE: Final = 512
"""Widest head whose rows the attention kernel's registers and shared memory hold."""

LOG2_E: Final = math.log2(math.e)
"""The kernels' softmaxes keep their scores times this, since a GPU's exponential is exp2."""

L2_NORM_EPS: Final = 1e-6
"""Added to a query's or a key's sum of squares, in `gated_delta_rule`."""


class TileColumn(IntEnum):
    """The columns of a tile table. Each says where one part of a tile starts, or is -1."""

    A = 0
    B = 1
    GAIN = 2
    BIAS = 3


class Segment(NamedTuple):
    """Consecutive rows of one sequence: a row of `paged_attention`'s `decodes` or `prefills`."""

    first_row: int
    num_rows: int
    first_position: int
    first_page: int
    """Where the sequence's page numbers start in `pages`."""


class Run(NamedTuple):
    """All of one sequence's rows in a step: a row of a recurrent op's `decodes` or `prefills`."""

    first_row: int
    num_rows: int
    first_position: int
    source_slot: int
    """Holds the state before the first row."""
    first_block: int = 0
    """Where a prefill's entries start in `blocks`."""


class RunTables(NamedTuple):
    """The tables that every recurrent op takes, which `ops.recurrent` describes."""

    saves: Tensor
    decodes: Tensor
    prefills: Tensor
    blocks: Tensor


class Recurrence(NamedTuple):
    """The inputs of a linear recurrence, in the delta rule's words."""

    q: Tensor
    """[T, key heads, K], like k. Neighbouring heads share a key head."""
    k: Tensor
    v: Tensor
    """[T, heads, V], in the dtype of q and k."""
    log_decay: Tensor
    """[T, heads], like beta."""
    beta: Tensor
    is_delta_rule: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.log_decay, self.beta


def has_vector_columns(tile_table: Tensor) -> bool:
    """Whether a tile table has the columns for gains and biases, or only those for A and B."""
    return tile_table.shape[1] > TileColumn.GAIN


def tile_count(rank: int) -> int:
    """How many tiles hold an adapter of this rank."""
    return -(-rank // TILE_RANK)


def shard_start(rank: int, size: int, length: int) -> int:
    """Where a rank's shard of `size` starts, along an axis of `length`.

    Shards have one size, so the last ones overlap if that does not divide the length.
    """
    return min(rank * size, length - size)


def shrunk_width(scales: Tensor) -> int:
    """How many columns the shrink's output has. Symbolic while a graph is traced."""
    return cast(int, torch.sym_min(scales.shape[0] * TILE_RANK, MAX_RANK))


class LoRA(NamedTuple):
    """The adapters of one linear: the arguments that `ops.lora` describes, as a record.

    `tile_tables` holds one tile table for each slice.
    """

    tile_tables: Sequence[Tensor]
    a: Tensor
    b: Tensor
    spans: Tensor
    scales: Tensor

    @classmethod
    def if_active(
        cls,
        tile_tables: Sequence[Tensor],
        a: Tensor | None = None,
        b: Tensor | None = None,
        spans: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> "LoRA | None":
        """An op's LoRA arguments, or None if the linear has no tables or the step no tiles."""
        if not tile_tables:
            return None
        if a is None or b is None or spans is None or scales is None:
            raise TypeError("tile_tables must come with a, b, spans and scales")
        return cls(tile_tables, a, b, spans, scales) if len(scales) else None

    @property
    def width(self) -> int:
        """How many columns the shrink's output has."""
        return shrunk_width(self.scales)


class QuantizedRows(NamedTuple):
    """A linear's input in FP8: the results of `quantize_rows`. x[m] is codes[m] * scales[m]."""

    codes: Tensor
    scales: Tensor
    """float32 [T]."""

    @classmethod
    def from_list(cls, tensors: Sequence[Tensor]) -> "QuantizedRows | None":
        """From an op's argument, which is empty if the input is not quantised."""
        return cls(*tensors) if tensors else None

    @classmethod
    def empty_for(cls, x: Tensor) -> "QuantizedRows":
        """Room for the rows of x [..., K]."""
        rows = math.prod(x.shape[:-1])
        codes = x.new_empty(rows, x.shape[-1], dtype=torch.float8_e4m3fn)
        return cls(codes, x.new_empty(rows, dtype=torch.float32))


class NormOverrides(NamedTuple, Generic[_T]):
    """Where the rows whose adapters replace a norm's weight find their own.

    Row m's starts in pool.flat at tile_table[norm_tiles[m] - 1, TileColumn.GAIN], if
    norm_tiles[m] > 0 and that entry is not -1.
    """

    tile_table: _T
    pool: _T
    norm_tiles: _T


class NormWeight(NamedTuple, Generic[_T]):
    """A norm's weight: of tensors in an op, and of graph nodes in a pass.

    None of them may be the output of a kernel in the same step: they are read early.
    """

    base: _T
    overrides: NormOverrides[_T] | None = None

    @classmethod
    def from_list(cls, items: Sequence[_T]) -> "NormWeight[_T]":
        """The inverse of `to_list`."""
        base, *overrides = items
        return cls(base, NormOverrides(*overrides) if overrides else None)

    def to_list(self) -> list[_T]:
        """As an op's argument, since a schema has no records."""
        return [self.base, *(self.overrides or ())]


class Routes(NamedTuple):
    """Which pairs go to which expert: the results of `expert_routes`."""

    order: Tensor
    offsets: Tensor

    @classmethod
    def empty_for(cls, like: Tensor, pairs: int, experts: int) -> "Routes":
        """Room for the routes, on this tensor's device."""
        return cls(*(like.new_empty(size, dtype=torch.int32) for size in (pairs, experts + 1)))

    @property
    def experts(self) -> int:
        return len(self.offsets) - 1

    def most_blocks(self, rows: int) -> int:
        """An upper bound on the blocks of `rows` pairs, when each expert starts a new block."""
        pairs = len(self.order)
        return min(pairs, (pairs + self.experts * (rows - 1)) // rows)


class Softmax(NamedTuple):
    """The arguments of `paged_attention` that shape its softmax."""

    scale: float
    window: int
    softcap: float
    sinks: Tensor | None
