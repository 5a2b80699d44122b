"""The settings of a tuning table that give a row the same bits in every tier.

Tensor cores add one instruction's products to the accumulator at a time. So all blocks' shapes give
one result, as long as a single accumulator runs along K, and adding zeros for other rows' tiles
changes nothing. What differs is the vendor library, any split of K, and each kernel's epilogue.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from . import tuning
from .tuning import LinearConfig, ShrinkConfig, Tuning

_SHRINK = ShrinkConfig(block_m=16, block_k=256, stages=4)
"""Its warps divide each step along K, so these blocks fix the order of its sums."""


@functools.cache
def settings(rows: Sequence[Tuning], op: tuning.Op, form: tuning.Form) -> Sequence[Tuning]:
    """One linear's tiers, each with its own settings if they are in order, or else the nearest."""
    # Hopper's GEMM adds biases after the expand, and the portable one before.
    on_hopper = any(_is_in_order(row.adapted, on_hopper=True) for row in rows)
    if op == "swiglu" and not _is_in_order(rows[-1].adapted, rows[-1].adapted.hopper):
        return tuning.untuned(op, form)  # two linears and an activation, in every tier
    if not any(_is_in_order(row.adapted, on_hopper) for row in rows):
        rows = tuning.untuned("experts", form)  # whose GEMM is always ours
    return [_tier(rows, index, on_hopper) for index in range(len(rows))]


def _tier(rows: Sequence[Tuning], index: int, on_hopper: bool) -> Tuning:
    own = rows[index]
    nearest_first = [*rows[index:], *reversed(rows[:index])]
    plain = (each for row in nearest_first for each in (row.plain, row.adapted))
    # A portable kernel's plain settings may leave no room for the expand.
    adapted = (
        each for row in nearest_first for each in (row.adapted, *[row.plain] * row.plain.hopper)
    )
    return dataclasses.replace(
        own,
        plain=_first_in_order(plain, on_hopper),
        adapted=_first_in_order(adapted, on_hopper),
        shrink=dataclasses.replace(_SHRINK, lanes=own.shrink.lanes, band=own.shrink.band),
    )


def _first_in_order(configs: Iterable[LinearConfig], on_hopper: bool) -> LinearConfig:
    return dataclasses.replace(next(c for c in configs if _is_in_order(c, on_hopper)), parts=1)


def _is_in_order(config: LinearConfig, on_hopper: bool) -> bool:
    """Whether one accumulator of the chosen kernel runs along K, once `parts` is 1."""
    is_folded = config.hopper and config.transposed and config.block_n < 64
    splits_k = config.gemv or config.by_warps or is_folded
    return config.fused and config.hopper == on_hopper and not splits_k
