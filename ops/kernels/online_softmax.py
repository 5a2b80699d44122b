"""Device functions that fold blocks of a paged KV cache into a running softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import layout
from .fp8 import widen_e4m3


class Cache(NamedTuple):
    """How one layer's keys and values, and the table of their pages, lie in memory."""

    key_dim: int
    value_dim: int
    key_stride: int
    """From one slot to the next."""
    value_stride: int
    page_size: int
    page_stride: int
    """From one of a sequence's page numbers to the next."""


@triton.jit
def slot_of(pages: tl.tensor, position: tl.tensor, CACHE: tl.constexpr) -> tl.tensor:
    page = tl.load(pages + position // CACHE.page_size * CACHE.page_stride)
    return page.to(tl.int64) * CACHE.page_size + position % CACHE.page_size


@triton.jit
def load_cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Keys or values. Those of an FP8 cache are widened to `dtype`, and still lack their scale."""
    cached = tl.load(pointers, mask, 0.0)
    if cached.dtype == tl.uint8:
        cached = widen_e4m3(cached, dtype)
    return cached


@triton.jit
def attend_blocks(
    state: tl.tuple,
    query: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    CACHE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr = True,
) -> tl.tuple:
    """Fold blocks begin..end of the context into the running softmax, `state`.

    If MASKED, only the tokens oldest <= p < length are read. Unless CAUSAL, a row sees those
    after its own too.
    """
    total, row_max, row_sum = state
    n, d, e = tl.arange(0, BLOCK_N), tl.arange(0, query.shape[1]), tl.arange(0, total.shape[1])
    key_offsets = n[:, None] * CACHE.key_stride + d[None, :]
    value_offsets = n[:, None] * CACHE.value_stride + e[None, :]
    for block in range(begin, end):
        first = block * BLOCK_N
        slot = slot_of(pages, first, CACHE)
        key_mask, value_mask = (d < CACHE.key_dim)[None, :], (e < CACHE.value_dim)[None, :]
        if MASKED:
            # A slot that no row sees may hold NaN, which a zero weight would not hide.
            is_seen = (first + n < length)[:, None]
            if WINDOW:
                is_seen = is_seen & (first + n >= oldest)[:, None]
            key_mask, value_mask = key_mask & is_seen, value_mask & is_seen
        key = load_cached(keys + slot * CACHE.key_stride + key_offsets, key_mask, query.dtype)
        scores = tl.dot(query, key.T, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        if MASKED:
            distance = positions[:, None] - (first + n)[None, :]
            visible = distance >= 0 if CAUSAL else (first + n < length)[None, :]
            if WINDOW:
                visible = visible & (distance < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        value = load_cached(
            values + slot * CACHE.value_stride + value_offsets, value_mask, key.dtype
        )
        total *= decay[:, None]
        total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
        row_max = new_max
        row_sum = row_sum * decay + tl.sum(weights, 1)
    return total, row_max, row_sum


@triton.jit
def nothing_seen(
    sinks: tl.tensor, head: tl.tensor, has_sink: tl.tensor, BLOCK_V: tl.constexpr
) -> tl.tuple:
    """The softmax of rows that have seen no token, but perhaps their heads' sinks."""
    # A finite floor keeps exp2(row_max - new_max) a number while a row has seen nothing.
    row_max = tl.full(head.shape, -1e30, tl.float32)
    row_sum = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, has_sink, 0.0).to(tl.float32) * layout.LOG2_E
        row_max = tl.where(has_sink, sink, row_max)
        row_sum = has_sink.to(tl.float32)
    return tl.zeros((head.shape[0], BLOCK_V), tl.float32), row_max, row_sum


@triton.jit
def normalize(state: tl.tuple, kv_scales: tl.tensor) -> tl.tensor:
    """The result of a softmax that has seen all of its tokens."""
    total, _, row_sum = state
    if kv_scales is not None:
        total *= tl.load(kv_scales + 1)
    return total / tl.maximum(row_sum, 1e-30)[:, None]
