"""Sizes that the ops and their callers must agree on."""

from typing import Final

TILE_RANK: Final = 16
"""Width of a rank tile: the smallest inner dimension of a tensor-core product."""

MAX_RANK: Final = 2048
"""Most ranks that one row can use, summed over its adapters. Bounds the shrink's output."""

MAX_SLICES: Final = 3
"""Most weights in one fused linear."""

PAGE_SIZE: Final = 64
"""Tokens in a page of the KV cache."""

SPAN_TOKENS: Final = 128
"""Most query tokens in one prefill span of `paged_attention`."""


def tile_count(rank: int) -> int:
    return -(-rank // TILE_RANK)
