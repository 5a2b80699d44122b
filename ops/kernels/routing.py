"""Routing for experts: from a router's scores to each expert's pairs, with no host or atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .gpu import Gpu, is_building, launch

_BLOCK = 1024


@triton.jit
def top_k_kernel(
    values: tl.tensor,
    indices: tl.tensor,
    scores: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The K largest scores of one row, by one warp. Of equal scores, the first wins."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0)
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    score = tl.load(scores + row * EXPERTS + e, e < EXPERTS)
    # NaN counts as largest, as in torch, so even a padding row names experts that exist.
    key = tl.where(score == score, score.to(tl.float32), float("inf"))
    free = e < EXPERTS
    place = tl.zeros_like(e)
    for rank in range(K):
        best = tl.max(tl.where(free, key, float("-inf")))
        chosen = e == tl.min(tl.where(free & (key == best), e, EXPERTS))
        free = free & ~chosen
        place = tl.where(chosen, rank, place)
    if SOFTMAX:
        weights = tl.where(
            e < EXPERTS, tl.exp(key - tl.max(tl.where(e < EXPERTS, key, -1e38))), 0.0
        )
        score = (weights / tl.sum(weights)).to(score.dtype)
    taken = (e < EXPERTS) & ~free
    tl.store(values + row * K + place, score, taken)
    tl.store(indices + row * K + place, e.to(tl.int64), taken)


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


def top_k(scores: Tensor, k: int, softmax: bool = False) -> tuple[Tensor, Tensor]:
    """The GPU path of `ops.experts.top_k`."""
    rows, experts = scores.shape
    values = scores.new_empty(rows, k)
    indices = scores.new_empty(rows, k, dtype=torch.int64)
    if is_building():  # a router's own code may index by them
        indices.zero_()
    launch(
        top_k_kernel, (rows,), Gpu.of(scores.device),
        values, indices, scores, EXPERTS=experts, K=k, SOFTMAX=softmax, num_warps=1,
    )  # fmt: skip
    return values, indices


def routes(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The GPU path of `expert_routes`, for flat `choices`."""
    order = choices.new_empty(len(choices), dtype=torch.int32)
    offsets = choices.new_empty(experts + 1, dtype=torch.int32)
    gpu = Gpu.of(choices.device)
    launch(routes_kernel, (experts,), gpu, order, offsets, choices, len(order), BLOCK=_BLOCK)
    return order, offsets
