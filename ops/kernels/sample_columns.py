"""Device functions that name the columns of the sampler's tables, and the planes of its summaries.

A *bin* is `BIN` consecutive tokens. The summaries have a number for each bin in each plane.
"""

from typing import Final

import triton
import triton.language as tl

from ..sample_tables import Drawn, Settings

BIN: Final = 128
PLANES: Final = (
    "best_scores",
    "best_ids",  # of a greedy sample
    "masses",  # of a random one: the sum of the bin's weights, were its own best score the best
    "max_logits",
    "logit_masses",  # for a log-probability: the same of the logits, at a temperature of 1
    "live_bins",  # the draw's own list
)


@triton.constexpr_function
def _index(table: str, name: str) -> int:
    fields = {"settings": Settings._fields, "drawn": Drawn._fields, "planes": PLANES}
    return fields[table].index(name)


@triton.jit
def setting(settings: tl.tensor, name: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """From a pointer to a sample's `Settings`, one of them."""
    return tl.load(settings + _index("settings", name)).to(dtype)


@triton.jit
def report(drawn: tl.tensor, name: tl.constexpr, value: tl.tensor) -> None:
    """Through a pointer to a sample's `Drawn`, set one of its fields."""
    tl.store(drawn + _index("drawn", name), value.to(tl.float64))


@triton.jit
def plane(summaries: tl.tensor, name: tl.constexpr, num_bins: tl.tensor) -> tl.tensor:
    """From a pointer to a sample's summaries, the pointer to one plane."""
    return summaries + _index("planes", name) * num_bins


@triton.jit
def weights_of(scores: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """exp((scores - best) / temperature), and 0 where even the best is -inf."""
    log2_e = 1.4426950408889634
    return tl.exp2((scores - tl.where(best == -float("inf"), 0.0, best)) * (log2_e / temperature))
