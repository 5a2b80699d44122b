"""Causal attention over a paged KV cache."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import PAGE_SIZE, Softmax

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
) -> None:
    """out[m] = softmax(scale * q[m] K^T) V over the tokens of row m's request, up to its own.

    Writes the rows of `out` that a span names and reads no others. Mutates nothing else.

    Args:
        out, q: [T, heads, D], contiguous.
        keys, values: [slots, kv_heads, D], contiguous; they already hold this step's tokens.
            A request's token p is in slot pages[first_page + p // PAGE_SIZE] * PAGE_SIZE
            + p % PAGE_SIZE.
        pages: int32, the page lists of all requests, end to end.
        decodes: int32 [n, 4], spans of one token: (first row, tokens, first position,
            first_page). A span of no tokens is padding.
        prefills: the same, for spans of at most SEGMENT_TOKENS tokens.
        window: how many tokens a row sees, its own included; 0 for all.
        softcap: if not 0, each scaled score s becomes softcap * tanh(s / softcap).
        sinks: [heads], one more score in each softmax, whose value is zero.
    """
    softmax = Softmax(scale, window, softcap, sinks)
    if q.is_cuda:
        from .kernels import attention as kernels

        kernels.attend(out, q, keys, values, pages, decodes, prefills, softmax)
        return
    for batch in _batches(decodes.numpy().tobytes() + prefills.numpy().tobytes(), window):
        _attend(out, q, keys, values, pages, batch, softmax)


@paged_attention.register_fake
def _(*_: object, **__: object) -> None:
    return None


class _Batch(NamedTuple):
    """Spans of equal length, with their contexts padded to the longest."""

    rows: Tensor
    page_index: Tensor
    page_offset: Tensor
    visible: Tensor


@functools.lru_cache(2)
def _batches(contents: bytes, window: int) -> list[_Batch]:
    """Cached by contents, since every layer of a step asks the same."""
    spans = torch.from_numpy(np.frombuffer(contents, np.int32).reshape(-1, 4).astype(np.int64))
    batches = []
    for tokens in filter(None, spans[:, 1].unique().tolist()):
        alike, offsets = spans[spans[:, 1] == tokens], torch.arange(tokens)
        longest = int(alike[:, 2].max()) + tokens
        for own in alike[alike[:, 2].argsort()].split(max(1, _GATHER_TOKENS // longest)):
            rows, positions = own[:, 0:1] + offsets, own[:, 2:3] + offsets
            context = torch.arange(int(positions.max()) + 1)
            # Padding repeats the span's last token, since an unwritten slot may hold NaN.
            source = torch.minimum(context, positions[:, -1:])
            distance = positions[:, None, :, None] - context
            visible = (distance >= 0) & (distance < window) if window else distance >= 0
            batches.append(
                _Batch(rows, own[:, 3:4] + source // PAGE_SIZE, source % PAGE_SIZE, visible)
            )
    return batches


def _attend(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    batch: _Batch,
    softmax: Softmax,
) -> None:
    (rows, page_index, page_offset, visible), (scale, _, softcap, sinks) = batch, softmax
    slots = page_offset.add(pages[page_index], alpha=PAGE_SIZE)
    k, v = (
        cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
        for cache in (keys, values)
    )
    queries = q[rows].transpose(1, 2)
    if softcap or sinks is not None:
        k, v = (t.float().repeat_interleave(q.shape[1] // keys.shape[1], 1) for t in (k, v))
        scores = queries.float() @ k.mT * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        mass = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
        mass = mass if sinks is None else mass.logaddexp(sinks.float()[:, None, None])
        result = ((scores - mass).exp_() @ v).to(q.dtype)
    else:
        result = F.scaled_dot_product_attention(
            queries, k, v, visible, scale=scale, enable_gqa=True
        )
    out[rows] = result.transpose(1, 2)
