"""The settings of a tuning table that give a row the same bits in every tier.

Tensor cores add one instruction's products to the accumulator at a time. So all blocks' shapes give
one result, as long as a single accumulator runs along K, and adding zeros for other rows' tiles
changes nothing. What differs is the vendor library, any split of K, and some kernels' epilogues.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from . import tuning
from .tuning import LinearConfig, ShrinkConfig, Tuning

_SHRINK = ShrinkConfig(block_m=16, block_k=256, stages=4)
"""Its warps divide each step along K, so `block_k` fixes the order of its sums."""
_TALL_SHRINK = dataclasses.replace(_SHRINK, block_m=32, stages=3, always_splits_k=True)
"""The same sums for many rows. It takes more shared memory than untuned settings may."""


@functools.cache
def settings(
    rows: Sequence[Tuning], op: tuning.Op, form: tuning.Form, has_bias: bool = False
) -> Sequence[Tuning]:
    """One linear's tiers, each with its own settings if they are in order, or else the nearest."""
    if op == "swiglu" and not _is_in_order(rows[-1].adapted):
        return tuning.untuned(op, form)  # two linears and an activation, in every tier
    is_tuned = rows != tuning.untuned(op, form)
    if not any(_is_in_order(row.adapted) for row in rows):
        rows = tuning.untuned("experts", form)  # whose GEMM is always ours
    usable = {each for row in rows for each in (row.plain, row.adapted) if _is_in_order(each)}
    if has_bias or op == "experts":
        # Hopper's GEMM adds biases after the expand, and gates experts' products before it rounds
        # them. The portable ones do each the other way round, so only one kind will do.
        on_hopper = any(row.adapted.hopper and row.adapted in usable for row in rows)
        usable = {config for config in usable if config.hopper == on_hopper}
    return [_tier(rows, index, usable, is_tuned) for index in range(len(rows))]


def _tier(rows: Sequence[Tuning], index: int, usable: set[LinearConfig], is_tuned: bool) -> Tuning:
    own = rows[index]
    nearest_first = [*rows[index:], *reversed(rows[:index])]
    plain = (each for row in nearest_first for each in (row.plain, row.adapted))
    # A portable kernel's plain settings may leave no room for the expand.
    adapted = (
        each for row in nearest_first for each in (row.adapted, *[row.plain] * row.plain.hopper)
    )
    shrink = _TALL_SHRINK if is_tuned and not own.shrink.has_few_rows else _SHRINK
    return dataclasses.replace(
        own,
        plain=_first_usable(plain, usable),
        adapted=_first_usable(adapted, usable),
        shrink=dataclasses.replace(shrink, lanes=own.shrink.lanes, band=own.shrink.band),
    )


def _first_usable(configs: Iterable[LinearConfig], usable: set[LinearConfig]) -> LinearConfig:
    return dataclasses.replace(next(config for config in configs if config in usable), parts=1)


def _is_in_order(config: LinearConfig) -> bool:
    """Whether one accumulator of our own kernel runs along K, once `parts` is 1."""
    is_folded = config.hopper and config.transposed and config.block_n < 64
    return config.fused and not (config.gemv or config.by_warps or is_folded)
