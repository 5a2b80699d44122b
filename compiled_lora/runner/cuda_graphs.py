"""Which steps have a CUDA graph, and which graph a step takes."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from ..scheduler.limits import MAX_PADDING, Limits
from .input_buffers import StepShape

_FULL_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 1025, 128))
# Beyond the last, only the largest step has a graph: chunked prefill makes many of those.
_PIECEWISE_SIZES = (16, 32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
MANY_TOKENS = _PIECEWISE_SIZES[-1]
"""A larger step keeps the device busy even without a graph."""


class GraphKey(NamedTuple):
    """Names one captured step."""

    shape: StepShape
    is_full: bool
    """One graph up to the tokens, for steps that only decode or verify. Otherwise piecewise."""


class GraphDispatcher:
    """Pads a step to a captured size. Each size has a graph for no adapters and one for any."""

    def __init__(self, limits: Limits) -> None:
        largest = limits.max_num_batched_tokens
        self.piecewise_sizes = _up_to((*_PIECEWISE_SIZES, largest), largest)
        self._full_sizes = _up_to(_FULL_SIZES, limits.max_num_samples)
        self._max_tiles = limits.pool.max_step_tiles

    def keys_to_capture(self) -> list[GraphKey]:
        """Every key that `find` may give, the largest first."""
        keys = {
            GraphKey(StepShape(num_tokens, num_tiles), is_full)
            for is_full in (True, False)
            for num_tokens in self._sizes(is_full)
            for num_tiles in (0, self._max_tiles)
        }
        return sorted(keys, reverse=True)

    def largest_keys(self) -> list[GraphKey]:
        """The piecewise key and the full one whose graphs take the most memory."""
        return [
            GraphKey(StepShape(self._sizes(is_full)[-1], self._max_tiles), is_full)
            for is_full in (False, True)
        ]

    def find(self, shape: StepShape, *, is_decode_only: bool) -> GraphKey | None:
        """The smallest graph that holds a step, unless it would be mostly padding."""
        for is_full in (True, False) if is_decode_only else (False,):
            sizes = self._sizes(is_full)
            index = bisect.bisect_left(sizes, shape.num_tokens)
            if index < len(sizes) and sizes[index] - shape.num_tokens < MAX_PADDING:
                num_tiles = self._max_tiles if shape.num_tiles else 0
                return GraphKey(StepShape(sizes[index], num_tiles), is_full)
        return None

    def _sizes(self, is_full: bool) -> list[int]:
        return self._full_sizes if is_full else self.piecewise_sizes


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})
