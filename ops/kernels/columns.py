"""Device functions that name the columns of the tile tables, of segments and of runs.

They are functions, not global `tl.constexpr`s, since Triton checks each such global again on every
launch, for about a microsecond apiece. Kernels read `layout.TILE_RANK` through its module for the
same reason. tests/ops/test_columns.py holds the offsets to their records.
"""

import triton
import triton.language as tl

from ..layout import Run, Segment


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


@triton.jit
def load_run(runs: tl.tensor, index: tl.tensor) -> Run:
    """One row of a table of runs."""
    row = runs + 5 * index
    return Run(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4))


@triton.jit
def rows_of_block(run: Run, block: tl.tensor, PAGE: tl.constexpr) -> tl.tuple:
    """A run's block-th page: its offsets from the first row, which are rows, and the last row's."""
    start = block * PAGE - run.first_position % PAGE
    offsets = start + tl.arange(0, PAGE)
    is_row = (offsets >= 0) & (offsets < run.num_rows)
    return offsets, is_row, tl.minimum(start + PAGE, run.num_rows) - 1
