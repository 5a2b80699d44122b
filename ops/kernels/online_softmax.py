"""Device functions that fold blocks of a paged KV cache into a running softmax."""

import triton
import triton.language as tl

from .. import layout
from .context import Context, load_cached, slot_of


@triton.jit
def attend_blocks(
    state: tl.tuple,
    query: tl.tensor,
    positions: tl.tensor,
    context: Context,
    begin: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr = True,
) -> tl.tuple:
    """Fold blocks begin..end of the context into the running softmax, `state`.

    If MASKED, only the tokens oldest <= p < length are read. Unless CAUSAL, a row sees those
    after its own too.
    """
    total, row_max, row_sum = state
    keys, values, _ = context
    n, d, e = tl.arange(0, BLOCK_N), tl.arange(0, query.shape[1]), tl.arange(0, total.shape[1])
    key_offsets = n[:, None] * SHAPE.key_stride + d[None, :]
    value_offsets = n[:, None] * SHAPE.value_stride + e[None, :]
    for block in range(begin, end):
        first = block * BLOCK_N
        slot = slot_of(context, first, SHAPE)
        key_mask, value_mask = (d < SHAPE.key_dim)[None, :], (e < SHAPE.value_dim)[None, :]
        if MASKED:
            # A slot that no row sees may hold NaN, which a zero weight would not hide.
            is_seen = (first + n < length)[:, None]
            if SHAPE.window:
                is_seen = is_seen & (first + n >= oldest)[:, None]
            key_mask, value_mask = key_mask & is_seen, value_mask & is_seen
        key = load_cached(keys + slot * SHAPE.key_stride + key_offsets, key_mask, query.dtype)
        scores = tl.dot(query, key.T, input_precision="ieee") * scale
        if SHAPE.softcap > 0:
            scores = SHAPE.softcap * (2 * tl.sigmoid(scores * (2 / SHAPE.softcap)) - 1)  # tanh
        if MASKED:
            distance = positions[:, None] - (first + n)[None, :]
            visible = distance >= 0 if CAUSAL else (first + n < length)[None, :]
            if SHAPE.window:
                visible = visible & (distance < SHAPE.window)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        value = load_cached(
            values + slot * SHAPE.value_stride + value_offsets, value_mask, key.dtype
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
