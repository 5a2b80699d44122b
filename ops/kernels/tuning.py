"""Kernel settings by token count and output width, from the table for each architecture.

`tools/tune.py` writes the tables. They hold for 16-bit types. Without one, a dense GEMM is the
vendor library's, and the settings fit 64 KiB of shared memory.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from .gpu import Gpu

TABLES = Path(__file__).parent / "tables"
Op: TypeAlias = Literal["linear", "swiglu", "gate", "experts"]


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
    """1 stands for the gate's own kernel."""
    block_n: int = 64
    block_k: int = 64
    block_r: int = 32
    stages: int = 3
    warps: int = 4
    transposed: bool = False
    descriptors: bool = False
    persistent: bool = False

    @property
    def constants(self) -> dict[str, int]:
        blocks = {"M": self.block_m, "N": self.block_n, "K": self.block_k, "R": self.block_r}
        sizes = {f"BLOCK_{name}": size for name, size in blocks.items()}
        # Expand takes over the shared memory of the main loop.
        expand = min(self.stages * self.block_k // self.block_r, 4)
        return sizes | {"EXPAND_STAGES": expand, "num_stages": self.stages, "num_warps": self.warps}


@dataclass(frozen=True)
class Tuning:
    """The settings for at most `tokens` rows (an expert's, on average) and `outputs` columns."""

    tokens: int
    outputs: int
    plain: LinearConfig
    adapted: LinearConfig
    shrink: ShrinkConfig


_LIBRARY = (
    Tuning(256, 0, LinearConfig(), LinearConfig(), ShrinkConfig()),
    Tuning(257, 0, LinearConfig(), LinearConfig(block_m=64), ShrinkConfig(64, 64, lanes=4)),
)
_FEW, _MANY = LinearConfig(True, 16, 64, 64, transposed=True), LinearConfig(True, 64, 64, 32)
UNTUNED: dict[Op, Sequence[Tuning]] = {
    "linear": _LIBRARY,
    "swiglu": _LIBRARY,
    "gate": _LIBRARY,
    "experts": (
        Tuning(16, 0, _FEW, _FEW, ShrinkConfig(lanes=4)),
        Tuning(17, 0, _MANY, _MANY, ShrinkConfig(64, 64, lanes=4)),
    ),
}


def _parse(row: dict[str, Any]) -> Tuning:
    plain, adapted = LinearConfig(**row["plain"]), LinearConfig(**row["adapted"])
    return Tuning(row["tokens"], row["outputs"], plain, adapted, ShrinkConfig(**row["shrink"]))


@functools.cache
def table(gpu: Gpu, dtype: torch.dtype, op: Op) -> Sequence[Tuning]:
    """Ordered by tokens, then outputs."""
    path = TABLES / gpu.architecture / f"{op}.json"
    if dtype.itemsize != 2 or not path.exists():
        return UNTUNED[op]
    return tuple(_parse(row) for row in json.loads(path.read_text()))


def for_width(rows: Sequence[Tuning], outputs: int) -> list[Tuning]:
    """Of each tier, the first row that is wide enough. The last has no limit."""
    tiers = (list(tier) for _, tier in itertools.groupby(rows, lambda row: row.tokens))
    return [next((row for row in tier if outputs <= row.outputs), tier[-1]) for tier in tiers]


def choose(rows: Sequence[Tuning], tokens: int) -> Tuning:
    """The first row that takes so many tokens. The last has no limit."""
    return next((row for row in rows if tokens <= row.tokens), rows[-1])


def tier_starts(gpu: Gpu, dtype: torch.dtype, op: Op) -> set[int]:
    """The fewest tokens that reach each tier, of this GPU's table and of the untuned one."""
    ends = (
        sorted({row.tokens for row in rows})[:-1] for rows in (table(gpu, dtype, op), UNTUNED[op])
    )
    return {1, *(end + 1 for tiers in ends for end in tiers)}
