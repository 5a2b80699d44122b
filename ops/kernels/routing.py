"""Routing for experts: from a router's scores to each expert's pairs, with no host or atomics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..invariance import is_batch_invariant
from ..layout import Routes
from .gpu import Gpu, is_building, launch

_BLOCK_TOKENS = 8
"""Of `top_k_kernel`, which gives each its own warp."""
_MANY_TOKENS = 256
"""Past this, `routes_kernel` takes more warps and larger blocks."""


class Choices(NamedTuple):
    """Each token's experts, and their weights."""

    weights: Tensor
    experts: Tensor


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer in the floats' order, which a warp compares at once."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _sort_pairs(
    order: tl.tensor, offsets: tl.tensor, choice: tl.tensor, pair: tl.tensor, EXPERTS: tl.constexpr
) -> None:
    """Route a few pairs, by counting for each those before it. Padding has chosen EXPERTS."""
    key = (choice * choice.numel + pair).reshape(choice.numel)
    place = tl.sum((key[None, :] < key[:, None]).to(tl.int32), 1)
    tl.store(order + place, key % choice.numel, key < EXPERTS * choice.numel)
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    ends = tl.sum((key[None, :] < (e[:, None] + 1) * choice.numel).to(tl.int32), 1)
    tl.store(offsets, 0)
    tl.store(offsets + 1 + e, ends, e < EXPERTS)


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
    k = tl.arange(0, triton.next_power_of_2(K))[None, :]
    score = tl.load(scores + t * EXPERTS + e, (t < tokens) & (e < EXPERTS), float("-inf"))
    score = score.to(tl.float32)
    # NaN counts as largest, as in torch, so even a padding row names experts that exist.
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    key = tl.where(e < EXPERTS, tl.where(score == score, _flip_negatives(bits), 0x7FFFFFFF), TAKEN)
    best_keys = tl.zeros((BLOCK_T, k.shape[1]), tl.int32)
    choice = tl.zeros((BLOCK_T, k.shape[1]), tl.int32)
    for rank in range(K):
        best_key = tl.max(key, 1, keep_dims=True)
        best = tl.min(tl.where(key == best_key, e, EXPERTS), 1, keep_dims=True)
        key = tl.where(e == best, TAKEN, key)
        best_keys = tl.where(k == rank, best_key, best_keys)
        choice = tl.where(k == rank, best, choice)
    weight = _flip_negatives(best_keys).to(tl.float32, bitcast=True)
    if SOFTMAX:
        largest = tl.max(score, 1, keep_dims=True)
        weight = tl.exp(weight - largest)
    if NORMALIZES:
        weight /= tl.sum(tl.where(k < K, weight, 0.0), 1, keep_dims=True)
    elif SOFTMAX:
        weight /= tl.sum(tl.exp(score - largest), 1, keep_dims=True)
    pair, exists = t * K + k, (t < tokens) & (k < K)
    tl.store(weights + pair, weight.to(weights.dtype.element_ty), exists)
    tl.store(choices + pair, choice.to(tl.int64), exists)
    if order is not None:
        _sort_pairs(order, offsets, tl.where(exists, choice, EXPERTS), pair, EXPERTS)


@triton.jit(do_not_specialize=["pairs"])
def routes_kernel(
    order: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A stable counting sort: a program counts the pairs before its expert's, then lists those."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    expert, experts = tl.program_id(0), tl.num_programs(0)
    i = tl.arange(0, BLOCK)
    before = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        choice = tl.load(choices + start + i, i < pairs - start, experts).to(tl.int32)
        before += (choice < expert).to(tl.int32)
    at = tl.sum(before)
    tl.store(offsets + expert, at)
    for start in range(0, pairs, BLOCK):
        choice = tl.load(choices + start + i, i < pairs - start, experts).to(tl.int32)
        own = (choice == expert).to(tl.int32)
        tl.store(order + at + tl.cumsum(own, 0) - 1, start + i, own > 0)
        at += tl.sum(own)
    tl.store(offsets + experts, at, expert == experts - 1)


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
        num_warps=_BLOCK_TOKENS,
    )  # fmt: skip
    return choices


def routes(choices: Tensor, experts: int) -> Routes:
    """The GPU path of `expert_routes`."""
    result = Routes.empty_for(choices, choices.numel(), experts)
    warps = 16 if len(choices) > _MANY_TOKENS else 4
    launch(
        routes_kernel, (experts,), Gpu.of(choices.device), *result, choices, choices.numel(),
        BLOCK=32 * warps * warps, num_warps=warps,
    )  # fmt: skip
    return result


def route_top_k(scores: Tensor, k: int, softmax: bool, normalizes: bool) -> tuple[Choices, Routes]:
    """The GPU path of `ops.experts.route_top_k`."""
    tokens, experts = scores.shape
    # That is another build, which may sum a softmax in another order.
    if 0 < tokens <= _BLOCK_TOKENS and not is_batch_invariant():
        result = Routes.empty_for(scores, tokens * k, experts)
        return top_k(scores, k, softmax, normalizes, result), result
    choices = top_k(scores, k, softmax, normalizes)
    return choices, routes(choices.experts, experts)
