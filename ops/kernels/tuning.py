"""Kernel settings by token count and output width, from the table for each architecture.

A tier is a range of token counts that get the same settings. `tools/tune.py` writes the tables,
which hold for 16-bit types. Without one, a dense GEMM is the vendor library's, and the settings
fit 64 KiB of shared memory.

On the H100, Hopper's own GEMM has most tiers up to 64 tokens, and the experts' prefill. Above that
the portable one often wins, since it leaves a shrink room to run beside it. No setting prefetches
weights or the KV cache into the L2 cache: in decode, that gains nothing.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from ..layout import LoRA
from ..packed import STRIPE
from .gpu import Gpu

TABLES = Path(__file__).parent / "tables"
Op: TypeAlias = Literal["linear", "swiglu", "gate", "experts"]
Form: TypeAlias = Literal["dense", "fp8", "fp8_blocks", "widened_fp8", "int4", "any_4bit"]
"""The kinds of weight that have tables of their own. `quantized.form_of` tells them apart."""
_WARP_ROWS = 16
"""The rows of one warp's tensor-core product."""


@dataclass(frozen=True)
class ShrinkConfig:
    """How to launch the shrink kernel."""

    block_m: int = 16
    block_k: int = 128
    stages: int = 3
    lanes: int = 16
    """How many programs divide the tiles of one band of rows between them."""
    parts: int = 1
    """How many programs divide a tile's K between them."""
    band: int = 1
    """Blocks of rows in a band. Many even the work out, where blocks differ in their tiles."""
    always_splits_k: bool = False
    """Whether it `splits_k` even with many rows, so that its sums have the order of few rows'."""

    @property
    def has_few_rows(self) -> bool:
        return self.block_m == _WARP_ROWS

    @property
    def splits_k(self) -> bool:
        """Whether the warps divide each step along K between them, instead of the rows.

        Few rows cannot be divided, and one long chain of products would wait on tensor cores that
        the GEMM beside it keeps busy.
        """
        return self.has_few_rows or self.always_splits_k


@dataclass(frozen=True)
class LinearConfig:
    """Which kernel computes a linear and its expand, and how to launch it."""

    fused: bool = False
    """Whether our kernel computes the base GEMM too, or only adds expand to the library's.

    If not, a quantised weight is widened whole, and then takes a dense one's settings.
    """
    block_m: int = 16
    block_n: int = 64
    block_k: int = 64
    block_r: int = 32
    """Ranks in one step of the expand."""
    stages: int = 3
    warps: int = 4
    transposed: bool = False
    """Whether the weight is the tensor cores' first operand, which suits few rows."""
    descriptors: bool = False
    """Whether operands go through tensor descriptors (TMA) instead of pointers."""
    persistent: bool = False
    """Whether one program for each processor loops over the blocks."""
    gemv: bool = False
    """Whether to use `gate_kernel`, which takes a row at a time and does its own shrink."""
    parts: int = 1
    """How many programs divide a block's K between them."""
    by_warps: bool = False
    """Whether a program's warps divide each step along K between them, instead of the block."""
    hopper: bool = False
    """Whether to use `hopper.gemm`, which is persistent, and takes `descriptors` for its output."""

    @property
    def constants(self) -> dict[str, int]:
        """The launch arguments that all the GEMM kernels take from these settings."""
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "BLOCK_R": self.block_r,
            # A loop that is given its stages also loads ahead what no product reads: the scales.
            "STAGES": self.stages,
            # Expand takes over the shared memory of the main loop.
            "EXPAND_STAGES": min(self.stages * self.block_k // self.block_r, 4),
            "num_stages": self.stages,
            "num_warps": self.warps,
        }


@dataclass(frozen=True)
class Tuning:
    """A row of a table: the settings for at most `tokens` rows and `outputs` columns.

    For experts, `tokens` counts one expert's rows, on average.
    """

    tokens: int
    outputs: int
    plain: LinearConfig
    """For a call without adapters."""
    adapted: LinearConfig
    """For a call with adapters."""
    shrink: ShrinkConfig


_LIBRARY = (
    Tuning(256, 0, LinearConfig(), LinearConfig(), ShrinkConfig()),
    Tuning(257, 0, LinearConfig(), LinearConfig(block_m=64), ShrinkConfig(64, 64, lanes=4)),
)
_FEW_PAIRS = LinearConfig(fused=True, block_m=16, block_n=64, block_k=64, transposed=True)
_MANY_PAIRS = LinearConfig(fused=True, block_m=64, block_n=64, block_k=32)
UNTUNED: dict[Op, Sequence[Tuning]] = {
    "linear": _LIBRARY,
    "swiglu": _LIBRARY,
    "gate": _LIBRARY,
    "experts": (
        Tuning(16, 0, _FEW_PAIRS, _FEW_PAIRS, ShrinkConfig(lanes=4)),
        Tuning(17, 0, _MANY_PAIRS, _MANY_PAIRS, ShrinkConfig(64, 64, lanes=4)),
    ),
}
"""The settings for a GPU, dtype or shape that no table covers."""

# A step along K is a stripe of 4-bit codes, or one of FP8's blocks.
_FEW_QUANTIZED = LinearConfig(fused=True, block_k=STRIPE, stages=2, transposed=True)
_MANY_QUANTIZED = dataclasses.replace(_FEW_QUANTIZED, block_m=64)
_QUANTIZED = (
    Tuning(16, 0, _FEW_QUANTIZED, _FEW_QUANTIZED, ShrinkConfig()),
    Tuning(256, 0, _MANY_QUANTIZED, _MANY_QUANTIZED, ShrinkConfig()),
)


def untuned(op: Op, form: Form = "dense") -> Sequence[Tuning]:
    """`UNTUNED`, for any form of weight."""
    if form == "dense" or op == "swiglu":
        return UNTUNED[op]
    must_stay_packed = op == "experts" or form in ("fp8", "fp8_blocks")
    return _QUANTIZED if must_stay_packed else (*_QUANTIZED, _LIBRARY[-1])


def promotes_fp8_sums(dtype: torch.dtype) -> bool:
    """Whether a GEMM of FP8 by FP8 adds up its steps in float32, for a result of this dtype.

    Hopper's tensor cores truncate their sums. bfloat16's rounding hides that; float16's does not.
    """
    return dtype == torch.float16


def are_aligned(x: torch.Tensor, weights: Sequence[torch.Tensor], lora: LoRA | None) -> bool:
    """Whether Triton can see that 16-byte loads reach a GEMM's rows, as the tables assume."""
    tensors = (x, *weights, lora.b) if lora else (x, *weights)
    return all(t.is_contiguous() and not (t.shape[-1] % 16 or t.data_ptr() % 16) for t in tensors)


def _parse(row: dict[str, Any]) -> Tuning:
    return Tuning(
        tokens=row["tokens"],
        outputs=row["outputs"],
        plain=LinearConfig(**row["plain"]),
        adapted=LinearConfig(**row["adapted"]),
        shrink=ShrinkConfig(**row["shrink"]),
    )


def table_path(gpu: Gpu, op: Op, form: Form = "dense") -> Path:
    return TABLES / gpu.architecture / (f"{op}.json" if form == "dense" else f"{form}_{op}.json")


@functools.cache
def table(gpu: Gpu, dtype: torch.dtype, op: Op, form: Form = "dense") -> Sequence[Tuning]:
    """An op's settings on this GPU, ordered by tokens and then by outputs."""
    if form == "fp8" and promotes_fp8_sums(dtype):
        form = "fp8_blocks"  # whose settings leave room for a second accumulator
    path = table_path(gpu, op, form)
    if dtype.itemsize != 2 or not path.exists():
        return untuned(op, form)
    return tuple(_parse(row) for row in json.loads(path.read_text()))


def for_width(rows: Sequence[Tuning], outputs: int) -> list[Tuning]:
    """Of each tier, the first row that is wide enough. The last has no limit."""
    tiers = (list(tier) for _, tier in itertools.groupby(rows, lambda row: row.tokens))
    return [next((row for row in tier if outputs <= row.outputs), tier[-1]) for tier in tiers]


def choose(rows: Sequence[Tuning], tokens: int) -> Tuning:
    """The first row that takes so many tokens. The last has no limit."""
    return next((row for row in rows if tokens <= row.tokens), rows[-1])


def tier_starts(gpu: Gpu, dtype: torch.dtype, op: Op, form: Form = "dense") -> set[int]:
    """The fewest tokens that reach each tier, of this GPU's table and of the untuned one."""
    starts = {1}
    for rows in (table(gpu, dtype, op, form), untuned(op, form)):
        limits = sorted({row.tokens for row in rows})
        starts.update(limit + 1 for limit in limits[:-1])
    return starts
