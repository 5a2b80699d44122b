"""Where every attention kernel finds a row's context: its keys and values in the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..layout import PAGE_SIZE, SEGMENT_TOKENS
from .fp8 import widen_e4m3


class Shape(NamedTuple):
    """What an attention kernel is built for: one layer's heads, its cache and its softmax."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    key_stride: int
    """From one slot to the next."""
    value_stride: int
    page_stride: int
    """From one of a sequence's page numbers to the next."""
    window: int
    softcap: float
    """Times log2(e), like the scores."""
    page: int = PAGE_SIZE
    rows: int = SEGMENT_TOKENS // 2
    """Of one warp group, in Hopper's kernel."""


class Context(NamedTuple):
    """Pointers to one KV head in the cache's first slot, and to a sequence's first page number."""

    key_cache: tl.tensor
    value_cache: tl.tensor
    """Not `values`, which Triton's tuples have for themselves."""
    pages: tl.tensor


@triton.jit
def context_of(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    kv_head: tl.tensor,
    first_page: tl.tensor,
    group: tl.tensor,
    SHAPE: tl.constexpr,
) -> Context:
    return Context(
        keys + kv_head * SHAPE.key_dim,
        values + kv_head * SHAPE.value_dim,
        pages + (first_page * SHAPE.page_stride + group),
    )


@triton.jit
def oldest_seen(position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The first position in the window of the row at this one."""
    return tl.maximum(position - SHAPE.window + 1, 0) if SHAPE.window else 0


@triton.jit
def slot_of(context: Context, position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    page = tl.load(context.pages + position // SHAPE.page * SHAPE.page_stride)
    return page.to(tl.int64) * SHAPE.page + position % SHAPE.page


@triton.jit
def load_cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Keys or values. Those of an FP8 cache are widened to `dtype`, and still lack their scale."""
    cached = tl.load(pointers, mask, 0.0)
    if cached.dtype == tl.uint8:
        cached = widen_e4m3(cached, dtype)
    return cached
