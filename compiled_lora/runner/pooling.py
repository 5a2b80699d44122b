"""Pools a step's hidden states and applies adapters' heads, after the graphs: others pay nothing.

The numbers are float64, and no reduction has a shape that follows the batch or the chunks. So they
are as reproducible as the hidden states are.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters.store.device_pool import DevicePool
from ..scheduler.plan import Pooled, Pooling
from ..utils.transfer import to_host

_GRID = 2.0**24
"""Terms of a sum are rounded to multiples of its inverse, which is float16's smallest number.

Sums of those below 2**29 are exact in float64, and so the same in any order.
"""
_ROWS_AT_ONCE = 256
"""Bounds the memory of their copy in float64."""


class PendingPooled(NamedTuple):
    """The results of a step's poolings, end to end, on their way to the host."""

    values: Tensor
    lengths: Sequence[int]

    def read(self) -> list[Pooled]:
        values = self.values.numpy()
        bounds = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        return [values[start:end] for start, end in bounds]


def start_pooling(
    poolings: Sequence[Pooling], hidden_states: Tensor, pool: DevicePool, *, is_by_sample: bool
) -> PendingPooled:
    """Compute each pooling. `is_by_sample` says that only the samples' rows are there."""
    results = []
    for rows, sample_index, classifier in poolings:
        if sample_index is None:
            results.append(_exact_sum(hidden_states[rows.start : rows.stop]))
            continue
        last = hidden_states[sample_index if is_by_sample else rows[-1]].double()
        results.append(last if classifier is None else _logits(last, *pool.classifier(classifier)))
    return PendingPooled(to_host(torch.cat(results)), [len(each) for each in results])


def _exact_sum(rows: Tensor) -> Tensor:
    sums = [part.double().mul_(_GRID).round_().sum(dim=0) for part in rows.split(_ROWS_AT_ONCE)]
    return torch.stack(sums).sum(dim=0) / _GRID


def _logits(hidden_state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = (weight * hidden_state).sum(dim=1)  # a GEMM would choose its kernel by alignment
    return logits if bias is None else logits + bias
