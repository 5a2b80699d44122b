"""Layers that carry a state from token to token: a short convolution, and two linear recurrences.

A step's rows are cut into *runs*, each the consecutive rows of one sequence. A run starts from the
state in one slot, and may save the state after a row into another. So to resume from a snapshot,
to take one, and to drop a rejected draft are all a choice of slots, and nothing is ever copied.

Every op here ends with the same five arguments:

    state     [slots, ...], contiguous. Slot 0 stands for zeros, and is never read or written.
    saves     int32 [T], the slot that takes the state after each row, or 0.
    decodes   int32 [n, 5], short runs, with the columns of `layout.Run`. A run of no rows is
              padding.
    prefills  the same, for runs of any length that save only at their end and at a page's end.
    blocks    int32, for each page that each of `prefills` touches in turn, that run's index.

A run may save into its own source, but into no other run's. The ops write the rows of `out` that
a run names, and read no others. NaN in a row reaches no other run, and no earlier page.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import L2_NORM_EPS, PAGE_SIZE, Recurrence, Run, RunTables


@torch.library.custom_op("compiled_lora::causal_conv", mutates_args=("out", "state"))
def causal_conv(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    state: Tensor,
    saves: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    blocks: Tensor,
) -> None:
    """out[t] = bias + the sum over j of weight[:, j] * x[t - (W - 1) + j], then SiLU if asked.

    `x` and `out` are [T, channels], and `weight` is [channels, W]. A state is the last W - 1 rows
    of x, oldest first.
    """
    tables = RunTables(saves, decodes, prefills, blocks)
    if x.is_cuda:
        from .kernels import conv as kernels

        kernels.convolve(out, x, weight, bias, silu, state, tables)
        return
    for history, parts in _runs(state, tables):
        for rows, slot in parts:
            extended = torch.cat([history, x[rows]])
            y = (extended.float().unfold(0, weight.shape[1], 1) * weight).sum(-1)
            y = y if bias is None else y + bias
            out[rows] = F.silu(y) if silu else y
            history = extended[len(y) :]
            if slot:
                state[slot] = history


@torch.library.custom_op("compiled_lora::gated_delta_rule", mutates_args=("out", "state"))
def gated_delta_rule(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    saves: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    blocks: Tensor,
) -> None:
    """For each row and head: S *= exp(log_decay); S += beta (v - S k) k^T; out = S q / sqrt(K).

    q and k are first scaled to length 1. The shapes are those of `layout.Recurrence`, `out` is
    like v, and a state is float32 [heads, V, K].
    """
    recurrence = Recurrence(q, k, v, log_decay, beta, is_delta_rule=True)
    _scan(out, recurrence, state, RunTables(saves, decodes, prefills, blocks))


@torch.library.custom_op("compiled_lora::selective_scan", mutates_args=("out", "state"))
def selective_scan(
    out: Tensor,
    c: Tensor,
    b: Tensor,
    x: Tensor,
    log_decay: Tensor,
    dt: Tensor,
    state: Tensor,
    saves: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    blocks: Tensor,
) -> None:
    """Mamba2's scan. For each row and head: S *= exp(log_decay); S += dt x b^T; out = S c.

    That is `gated_delta_rule` without its correction and its scaling, and the shapes are the same.
    """
    recurrence = Recurrence(c, b, x, log_decay, dt, is_delta_rule=False)
    _scan(out, recurrence, state, RunTables(saves, decodes, prefills, blocks))


def _runs(state: Tensor, tables: RunTables) -> Iterator[tuple[Tensor, list[tuple[slice, int]]]]:
    """Each run's first state and its parts: rows of one page, and the slot to save after them."""
    saves = tables.saves.tolist()
    for run in itertools.starmap(Run, tables.decodes.tolist() + tables.prefills.tolist()):
        ends = [
            run.first_row + count
            for count in range(1, run.num_rows + 1)
            if saves[run.first_row + count - 1]
            or (run.first_position + count) % PAGE_SIZE == 0
            or count == run.num_rows
        ]
        parts = [(slice(a, b), saves[b - 1]) for a, b in itertools.pairwise([run.first_row, *ends])]
        yield state[run.source_slot] if run.source_slot else torch.zeros_like(state[0]), parts


def _scan(out: Tensor, recurrence: Recurrence, state: Tensor, tables: RunTables) -> None:
    if out.is_cuda:
        from .kernels import scan as kernels

        kernels.scan(out, recurrence, state, tables)
        return
    for memory, parts in _runs(state, tables):
        for rows, slot in parts:
            out[rows], memory = _scan_rows(recurrence, rows, memory)
            if slot:
                state[slot] = memory


def _scan_rows(recurrence: Recurrence, rows: slice, memory: Tensor) -> tuple[Tensor, Tensor]:
    """These rows' outputs and the state after them, by products over all of the rows at once."""
    q, k, v, log_decay, beta = (t[rows].float().transpose(0, 1) for t in recurrence.tensors)
    q, k = (t.repeat_interleave(len(v) // len(t), 0) for t in (q, k))
    since_start = log_decay.cumsum(-1)[..., None]
    decays = (since_start - since_start.mT).exp().tril()  # from each column's row to each row
    writes = beta[..., None] * v
    if recurrence.is_delta_rule:
        q, k = (t * (t.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for t in (q, k))
        q = q * q.shape[-1] ** -0.5
        # Each row's write is less what the state and the earlier rows' writes give for its key.
        writes = writes - beta[..., None] * since_start.exp() * (k @ memory.mT)
        overlaps = beta[..., None] * (k @ k.mT) * decays
        writes = torch.linalg.solve_triangular(overlaps, writes, upper=False, unitriangular=True)
    y = since_start.exp() * (q @ memory.mT) + ((q @ k.mT) * decays) @ writes
    memory = since_start[:, -1:].exp() * memory + (writes.mT * decays[:, -1:]) @ k
    return y.transpose(0, 1), memory
