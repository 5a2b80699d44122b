"""Device functions that name the columns of the tile tables and of attention's segments.

They are functions, not global `tl.constexpr`s, since Triton checks each such global again on every
launch, for about a microsecond apiece. Kernels read `layout.TILE_RANK` through its module for the
same reason. tests/ops/test_columns.py holds the offsets to `TileColumn` and `Segment`.
"""

import triton
import triton.language as tl

from ..layout import Segment


@triton.jit
def a_column(entry: tl.tensor) -> tl.tensor:
    """From a pointer to a tile's entry in its table, the pointer to `TileColumn.A`."""
    return entry


@triton.jit
def b_column(entry: tl.tensor) -> tl.tensor:
    return entry + 1


@triton.jit
def gain_column(entry: tl.tensor) -> tl.tensor:
    return entry + 2


@triton.jit
def bias_column(entry: tl.tensor) -> tl.tensor:
    return entry + 3


@triton.jit
def load_segment(segments: tl.tensor, index: tl.tensor) -> Segment:
    """One row of a table of segments. The compiler drops the loads of fields that go unused."""
    row = segments + 4 * index
    return Segment(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3))
