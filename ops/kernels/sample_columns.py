"""Device functions that name the columns of the sampler's tables, and the planes of its summaries.

A *bin* is `BIN` consecutive tokens. The summaries have a number for each bin in each plane.
"""

from typing import Final

import triton
import triton.language as tl

from .. import layout
from ..sample_tables import Drawn, Settings

BIN: Final = 128
PLANES: Final = (
    "best_scores",
    "masses",  # if needed: the sum of the bin's weights, were its own best score the best
    "max_logits",
    "logit_masses",  # for a log-probability: the same of the logits, at a temperature of 1
    "live_bins",  # a list, by the search for the floor
    "kept_masses",  # the weight of the bin's tokens from the floor up
    "tallies",  # where the programs of `narrow_kernel` meet
    "search",  # its first cells are the `SEARCH_FIELDS`
)
SEARCH_FIELDS: Final = ("stage", "arrivals", "best", "goal", "low", "high", "too_high")
"""How far `narrow_kernel` has got. `score_kernel` zeroes the first two."""
NARROWED: Final = 1.0
SETTLED: Final = 2.0
"""The stages after 0: the floor is in a range; it is `low`, and `kept_masses` are right."""


@triton.constexpr_function
def _index(table: str, name: str) -> int:
    fields = {"settings": Settings._fields, "drawn": Drawn._fields, "planes": PLANES}
    return (fields | {"search": SEARCH_FIELDS})[table].index(name)


@triton.jit
def setting(settings: tl.tensor, name: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """From a pointer to a sample's `Settings`, one of them."""
    return tl.load(settings + _index("settings", name)).to(dtype)


@triton.jit
def changes_logits(settings: tl.tensor) -> tl.tensor:
    """Whether a sample has biases, penalties or a bitmask."""
    has_biases = setting(settings, "bias_row", tl.int32) >= 0
    has_penalties = setting(settings, "count_slot", tl.int32) >= 0
    return has_biases | has_penalties | (setting(settings, "bitmask_row", tl.int32) >= 0)


@triton.jit
def report(drawn: tl.tensor, name: tl.constexpr, value: tl.tensor) -> None:
    """Through a pointer to a sample's `Drawn`, set one of its fields."""
    tl.store(drawn + _index("drawn", name), tl.cast(value, tl.float64))


@triton.jit
def plane(summaries: tl.tensor, name: tl.constexpr, num_bins: tl.tensor) -> tl.tensor:
    """From a pointer to a sample's summaries, the pointer to one plane."""
    return summaries + _index("planes", name) * num_bins


@triton.jit
def search_field(search: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """From the pointer to a sample's plane "search", the pointer to one field."""
    return search + _index("search", name)


@triton.jit
def or_one(temperature: tl.tensor) -> tl.tensor:
    """The temperature of a sample's processed log-probabilities, which is 1 if it is greedy."""
    return tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def weights_of(scores: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """exp((scores - best) / temperature), and 0 where even the best is -inf."""
    shortfall = scores - tl.where(best == -float("inf"), 0.0, best)
    return tl.exp2(shortfall * (layout.LOG2_E / temperature))
