"""Which steps have a CUDA graph, and which graph a step takes."""

import bisect
from typing import NamedTuple

from ..step import MOST_PADDING, Limits
from .staging import Shape

_DECODE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 1025, 128))
# Beyond the last, only a full step has a graph: chunked prefill makes many of those.
_MIXED_SIZES = (16, 32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)


class GraphKey(NamedTuple):
    shape: Shape
    whole: bool
    """One graph up to the logits, for steps that only decode or verify. Otherwise piecewise."""


class GraphTable:
    """Each size has an adapter-free graph, and one that takes any adapters."""

    def __init__(self, limits: Limits) -> None:
        self._tiles = limits.step_tiles
        self._sizes = {
            True: _up_to(_DECODE_SIZES, limits.step_samples),
            False: _up_to((*_MIXED_SIZES, limits.step_tokens), limits.step_tokens),
        }

    @property
    def mixed_sizes(self) -> list[int]:
        return self._sizes[False]

    def keys(self) -> list[GraphKey]:
        """Largest first."""
        keys = {
            GraphKey(Shape(tokens, tiles), whole)
            for whole, sizes in self._sizes.items()
            for tokens in sizes
            for tiles in (0, self._tiles)
        }
        return sorted(keys, reverse=True)

    def find(self, shape: Shape, decode_only: bool) -> GraphKey | None:
        for whole in (True, False) if decode_only else (False,):
            sizes = self._sizes[whole]
            index = bisect.bisect_left(sizes, shape.tokens)
            if index < len(sizes) and sizes[index] - shape.tokens < MOST_PADDING:
                return GraphKey(Shape(sizes[index], self._tiles if shape.tiles else 0), whole)
        return None


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})
