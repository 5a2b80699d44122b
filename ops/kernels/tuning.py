"""Kernel settings by token count and output width, from the table for each architecture.

`tools/tune.py` writes the tables. They hold for 16-bit types; without one, the base GEMM is the
vendor library's.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .gpu import Gpu

TABLES = Path(__file__).parent / "tables"


@dataclass(frozen=True)
class ShrinkConfig:
    block_m: int = 16
    block_k: int = 128
    stages: int = 3
    lanes: int = 16
    """Programs that share out the tiles of one block of rows."""


@dataclass(frozen=True)
class LinearConfig:
    fused: bool = False
    """Whether our kernel computes the base GEMM too, or only adds expand to the library's."""
    block_m: int = 16
    block_n: int = 64
    block_k: int = 64
    block_r: int = 32
    stages: int = 3
    warps: int = 4
    transposed: bool = False
    descriptors: bool = False
    persistent: bool = False


@dataclass(frozen=True)
class Tuning:
    """The settings for at most `tokens` rows and `outputs` columns."""

    tokens: int
    outputs: int
    plain: LinearConfig
    adapted: LinearConfig
    shrink: ShrinkConfig


UNTUNED = (
    Tuning(256, 0, LinearConfig(), LinearConfig(), ShrinkConfig()),
    Tuning(257, 0, LinearConfig(), LinearConfig(block_m=64), ShrinkConfig(64, 64, lanes=4)),
)


def _parse(row: dict[str, Any]) -> Tuning:
    plain, adapted = LinearConfig(**row["plain"]), LinearConfig(**row["adapted"])
    return Tuning(row["tokens"], row["outputs"], plain, adapted, ShrinkConfig(**row["shrink"]))


@functools.cache
def table(gpu: Gpu, dtype: torch.dtype) -> tuple[Tuning, ...]:
    path = TABLES / f"{gpu.architecture}.json"
    if dtype.itemsize != 2 or not path.exists():
        return UNTUNED
    return tuple(_parse(row) for row in json.loads(path.read_text()))


def choose(rows: Sequence[Tuning], tokens: int, outputs: int = 0) -> Tuning:
    """The first row that covers the problem. The last tier and the last width have no limit."""
    tier = next((row.tokens for row in rows if tokens <= row.tokens), rows[-1].tokens)
    widths = [row for row in rows if row.tokens == tier]
    return next((row for row in widths if outputs <= row.outputs), widths[-1])


def tier_starts(gpu: Gpu, dtype: torch.dtype) -> list[int]:
    """The fewest tokens that reach each tier, of this GPU's table and of the untuned one."""
    ends = (sorted({row.tokens for row in rows})[:-1] for rows in (table(gpu, dtype), UNTUNED))
    return sorted({1, *(end + 1 for tiers in ends for end in tiers)})
