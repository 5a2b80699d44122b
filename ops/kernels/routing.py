"""Routing for experts: from a router's scores to each expert's pairs, with no host or atomics.

A program takes a block of tokens, as a matrix with a column for each expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import Routes
from .gpu import Gpu, is_building, launch

_BLOCK_TOKENS = 32
_WARPS = 16


class Choices(NamedTuple):
    """Each token's experts, and their weights."""

    weights: Tensor
    experts: Tensor


@triton.jit
def _ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores, which a warp compares in one instruction.

    NaN counts as largest, as in torch, so even a padding row names experts that exist.
    """
    key = tl.where(scores == scores, tl.where(scores == 0, 0.0, scores), float("inf"))
    bits = key.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _first_places(counts: tl.tensor, offsets: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Where each expert's pairs start. The first program stores that too."""
    e = tl.arange(0, counts.shape[0])
    ends = tl.cumsum(counts, 0)
    tl.store(offsets + e, ends - counts, (e < EXPERTS) & (tl.program_id(0) == 0))
    tl.store(offsets + e + 1, ends, (e == EXPERTS - 1) & (tl.program_id(0) == 0))
    return ends - counts


@triton.jit(do_not_specialize=["tokens"])
def top_k_kernel(
    weights: tl.tensor,
    choices: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The K largest scores of each row. Of equal scores, the first wins.

    With `order`, this is the only program, and it makes the routes too.
    """
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    TAKEN: tl.constexpr = -(2**31)
    t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    exists = (t < tokens) & (e < EXPERTS)
    score = tl.load(scores + t * EXPERTS + e, exists, float("-inf")).to(tl.float32)
    key = tl.where(exists, _ordered_bits(score), TAKEN)
    place = tl.full(key.shape, -1, tl.int32)
    for rank in range(K):
        is_best = key == tl.max(key, 1, keep_dims=True)
        is_chosen = e == tl.min(tl.where(is_best, e, EXPERTS), 1, keep_dims=True)
        key = tl.where(is_chosen, TAKEN, key)
        place = tl.where(is_chosen, rank, place)
    is_taken = exists & (place >= 0)
    if SOFTMAX:
        score = tl.exp(score - tl.max(score, 1, keep_dims=True))
    if NORMALIZES:
        score /= tl.sum(tl.where(is_taken, score, 0.0), 1, keep_dims=True)
    elif SOFTMAX:
        score /= tl.sum(score, 1, keep_dims=True)
    pair = t * K + place
    tl.store(weights + pair, score.to(weights.dtype.element_ty), is_taken)
    tl.store(choices + pair, e.to(tl.int64), is_taken)
    if order is not None:
        hits = is_taken.to(tl.int32)
        first_places = _first_places(tl.sum(hits, 0), offsets, EXPERTS)
        tl.store(order + first_places[None, :] + tl.cumsum(hits, 0) - 1, pair, is_taken)


@triton.jit
def _count_hits(
    choices: tl.tensor, t: tl.tensor, e: tl.tensor, tokens: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """How often each token has chosen each expert."""
    hits = tl.zeros((t.shape[0], e.shape[0]), tl.int32)
    for rank in tl.static_range(K):
        choice = tl.load(choices + t * K + rank, t < tokens, -1).to(tl.int32)
        hits += (choice[:, None] == e[None, :]).to(tl.int32)
    return hits


@triton.jit(do_not_specialize=["tokens"])
def count_kernel(
    counts: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """How many pairs each expert has in each block of tokens."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    own = tl.sum(_count_hits(choices, t, e, tokens, K), 0)
    tl.store(counts + tl.program_id(0) * EXPERTS + e, own, e < EXPERTS)


@triton.jit(do_not_specialize=["tokens"])
def routes_kernel(
    order: tl.tensor,
    offsets: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A stable counting sort of the pairs by expert. A lone program needs no `counts`."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    t = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    hits = _count_hits(choices, t, e, tokens, K)
    in_all, in_earlier_blocks = hits, tl.zeros_like(hits)
    if counts is not None:
        in_all = tl.zeros_like(hits)
        for first in range(0, tl.num_programs(0), BLOCK_T):
            block = first + tl.arange(0, BLOCK_T)[:, None]
            exists = (block < tl.num_programs(0)) & (e < EXPERTS)[None, :]
            count = tl.load(counts + block * EXPERTS + e[None, :], exists, 0)
            in_all += count
            in_earlier_blocks += tl.where(block < tl.program_id(0), count, 0)
    first_places = _first_places(tl.sum(in_all, 0), offsets, EXPERTS) + tl.sum(in_earlier_blocks, 0)
    places = first_places[None, :] + tl.cumsum(hits, 0) - hits
    for rank in tl.static_range(K):
        is_own = tl.load(choices + t * K + rank, t < tokens, -1).to(tl.int32)[:, None] == e[None, :]
        tl.store(order + tl.sum(tl.where(is_own, places, 0), 1), t * K + rank, t < tokens)
        places += is_own.to(tl.int32)


def top_k(
    scores: Tensor,
    k: int,
    softmax: bool = False,
    normalizes: bool = False,
    routes: Routes | None = None,
) -> Choices:
    """The GPU path of `ops.experts.top_k`. For one block of tokens, it can fill `routes` too."""
    tokens, experts = scores.shape
    choices = Choices(scores.new_empty(tokens, k), scores.new_empty(tokens, k, dtype=torch.int64))
    if is_building():  # a router's own code may index by them
        choices.experts.zero_()
    launch(
        top_k_kernel, (triton.cdiv(tokens, _BLOCK_TOKENS),), Gpu.of(scores.device),
        *choices, *(routes or (None, None)), scores, tokens,
        EXPERTS=experts, K=k, SOFTMAX=softmax, NORMALIZES=normalizes, BLOCK_T=_BLOCK_TOKENS,
        num_warps=_WARPS,
    )  # fmt: skip
    return choices


def routes(choices: Tensor, experts: int) -> Routes:
    """The GPU path of `expert_routes`."""
    gpu = Gpu.of(choices.device)
    tokens, k = choices.shape
    blocks = max(triton.cdiv(tokens, _BLOCK_TOKENS), 1)
    constants = {"EXPERTS": experts, "K": k, "BLOCK_T": _BLOCK_TOKENS, "num_warps": _WARPS}
    counts = None
    if blocks > 1:
        counts = choices.new_empty(blocks, experts, dtype=torch.int32)
        launch(count_kernel, (blocks,), gpu, counts, choices, tokens, **constants)
    result = Routes.empty_for(choices, tokens * k, experts)
    launch(routes_kernel, (blocks,), gpu, *result, counts, choices, tokens, **constants)
    return result


def route_top_k(scores: Tensor, k: int, softmax: bool, normalizes: bool) -> tuple[Choices, Routes]:
    """The GPU path of `ops.experts.route_top_k`."""
    tokens, experts = scores.shape
    if 0 < tokens <= _BLOCK_TOKENS:
        result = Routes.empty_for(scores, tokens * k, experts)
        return top_k(scores, k, softmax, normalizes, result), result
    choices = top_k(scores, k, softmax, normalizes)
    return choices, routes(choices.experts, experts)
