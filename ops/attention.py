"""Causal attention over a paged KV cache."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import PAGE_SIZE, Segment, Softmax
from .quantize_kv import widen

_GATHER_TOKENS = 1 << 14
"""The PyTorch path gathers about this many cached tokens at a time, which bounds its memory."""


@torch.library.custom_op("compiled_lora::paged_attention", mutates_args=("out",))
def paged_attention(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    scale: float,
    window: int,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    group: int = 0,
    kv_scales: Tensor | None = None,
    two_way: Tensor | None = None,
) -> None:
    """out[m] = softmax(scale * q[m] K^T) V over the tokens of row m's request, up to its own.

    Writes the rows of `out` that a segment names and reads no others. Mutates nothing else.
    A slot that none of a segment's rows sees may hold anything. NaN or infinity in one token never
    reaches the rows before it, whose pages other requests may share.

    Args:
        out, q: [T, heads, V] and [T, heads, D], contiguous.
        keys, values: [slots, kv_heads, D] and [slots, kv_heads, V], each slot contiguous; they
            already hold this step's tokens. A request's token p is in slot
            pages[first_page + p // PAGE_SIZE, group] * PAGE_SIZE + p % PAGE_SIZE.
        pages: int32 [n, groups], the page tables of all requests, end to end.
        decodes: int32 [n, 4], segments of one row, with the columns of `layout.Segment`.
            A segment of no rows is padding.
        prefills: the same, for segments of at most SEGMENT_TOKENS rows.
        window: how many tokens a row sees, its own included; 0 for all.
        softcap: if not 0, each scaled score s becomes softcap * tanh(s / softcap).
        sinks: [heads], one more score in each softmax, whose value is zero.
        kv_scales: float32 [2], if and only if the cache is FP8: it then holds the bytes that
            `quantize_kv` gave with these scales.
        two_way: more segments, of any length, over rows that the others name too. Such a row
            sees on to its segment's end, however far that is.
    """
    if (kv_scales is not None) != (keys.dtype == torch.uint8):
        raise ValueError("paged_attention takes kv_scales with an FP8 cache, and with no other")
    softmax = Softmax(scale, window, softcap, sinks)
    if q.is_cuda:
        from .kernels import attention as kernels

        kernels.attend(
            out, q, keys, values, pages, decodes, prefills, softmax, group, kv_scales, two_way
        )
        return
    key_scale, value_scale = (1.0, 1.0) if kv_scales is None else kv_scales.tolist()
    cache = _Cache(keys, values, pages[:, group], key_scale, value_scale)
    segments = decodes.numpy().tobytes() + prefills.numpy().tobytes()
    for batch in _batches(segments, window):
        out[batch.rows] = result = _attend(q, cache, batch, softmax)
        if batch.segments[0].num_rows > 1 and not result.sum(dtype=torch.float32).isfinite():
            for segment in batch.segments:
                _mend_first_rows(out, q, cache, segment, softmax)
    for row in () if two_way is None else two_way.tolist():
        batch = _batch([Segment(*row)], window, is_causal=False)
        out[batch.rows] = _attend(q, cache, batch, softmax)


class _Cache(NamedTuple):
    """One layer's keys and values, its column of the page table, and the scales of its numbers."""

    keys: Tensor
    values: Tensor
    pages: Tensor
    key_scale: float
    value_scale: float


class _Batch(NamedTuple):
    """Segments of equal length that attend in one call, with contexts padded to the longest."""

    segments: Sequence[Segment]
    rows: Tensor
    """[segments, rows]: each query's row of q."""
    page_index: Tensor
    """[segments, context]: where in `pages` each context token's page is."""
    page_offset: Tensor
    """[segments, context]: the token's slot within that page."""
    visible: Tensor
    """[segments, 1, rows, context]: the attention mask."""


@functools.lru_cache(2)
def _batches(contents: bytes, window: int) -> list[_Batch]:
    """Group a step's segments into batches. Cached by contents, since every layer asks the same."""
    table = np.frombuffer(contents, np.int32).reshape(-1, len(Segment._fields))
    segments = [Segment(*row) for row in table.tolist()]
    segments.sort(key=lambda segment: (segment.num_rows, segment.first_position))
    batches = []
    for num_rows, group in itertools.groupby(segments, lambda segment: segment.num_rows):
        if num_rows == 0:
            continue
        alike = list(group)
        longest_context = alike[-1].first_position + num_rows
        size = max(1, _GATHER_TOKENS // longest_context)
        for start in range(0, len(alike), size):
            batches.append(_batch(alike[start : start + size], window))
    return batches


def _batch(segments: Sequence[Segment], window: int, *, is_causal: bool = True) -> _Batch:
    first_row, _, first_position, first_page = torch.tensor(segments).split(1, dim=1)
    offsets = torch.arange(segments[0].num_rows)
    positions = first_position + offsets
    context = torch.arange(int(positions.max()) + 1)
    # A slot that no row sees may hold NaN, so the nearest one that is seen stands in for it.
    source = torch.minimum(context, positions[:, -1:])
    if window:
        source = torch.maximum(source, first_position - window + 1)
    distance = positions[:, None, :, None] - context
    visible = distance >= 0 if is_causal else torch.ones_like(distance, dtype=torch.bool)
    return _Batch(
        segments=segments,
        rows=first_row + offsets,
        page_index=first_page + source // PAGE_SIZE,
        page_offset=source % PAGE_SIZE,
        visible=visible & (distance < window) if window else visible,
    )


def _mend_first_rows(
    out: Tensor, q: Tensor, cache: _Cache, segment: Segment, softmax: Softmax
) -> None:
    """Attend again for the rows before a token that overflows, whose NaN a mask does not hide."""
    if out[segment.first_row : segment.first_row + segment.num_rows].isfinite().all():
        return
    most_that_work, fewest_that_fail = 0, segment.num_rows
    while (num_rows := (most_that_work + fewest_that_fail) // 2) > most_that_work:
        first_rows = _batch([segment._replace(num_rows=num_rows)], softmax.window)
        result = _attend(q, cache, first_rows, softmax)
        if result.isfinite().all():
            out[first_rows.rows] = result
            most_that_work = num_rows
        else:
            fewest_that_fail = num_rows


def _attend(q: Tensor, cache: _Cache, batch: _Batch, softmax: Softmax) -> Tensor:
    """[segments, rows, heads, V]: a batch's part of `out`."""
    slots = batch.page_offset.add(cache.pages[batch.page_index], alpha=PAGE_SIZE)
    k, v = (
        stored.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
        for stored in (cache.keys, cache.values)
    )
    if k.dtype == torch.uint8:
        k, v = widen(k, q.dtype), widen(v, q.dtype)
    scale = softmax.scale * cache.key_scale
    queries = q[batch.rows].transpose(1, 2)
    if softmax.softcap or softmax.sinks is not None:
        group = q.shape[1] // cache.keys.shape[1]
        k, v = (t.float().repeat_interleave(group, 1) for t in (k, v))
        scores = queries.float() @ k.mT * scale
        if softmax.softcap:
            scores = (scores / softmax.softcap).tanh() * softmax.softcap
        lse = scores.masked_fill_(~batch.visible, -torch.inf).logsumexp(-1, keepdim=True)
        if softmax.sinks is not None:
            lse = lse.logaddexp(softmax.sinks.float()[:, None, None])
        result: Tensor = ((scores - lse).exp_() @ v).to(q.dtype)
    else:
        result = F.scaled_dot_product_attention(
            queries, k, v, batch.visible, scale=scale, enable_gqa=True
        )
    if cache.value_scale != 1:
        result *= cache.value_scale
    return result.transpose(1, 2)
