"""Log-probabilities, computed on the device and read on the host once the step has ended."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..scheduler.plan import TokenLogprobs
from ..utils.transfer import to_device, to_host

_FEW_TOP = 31
"""Rows that ask for up to so many of the likeliest tokens form one group: that saves launches."""


class PendingLogprobs(NamedTuple):
    """The fields of `TokenLogprobs` for many rows, on their way to the host."""

    logprobs: Tensor
    ranks: Tensor
    top_token_ids: Tensor
    top_logprobs: Tensor

    def read(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*(t.tolist() for t in self), strict=True)]


class LogprobGroup(NamedTuple):
    """Rows that are computed together, since they ask for about as many of the likeliest tokens."""

    num_tops: Mapping[int, int]
    """How many each row asks for, in the order of `pending`."""
    pending: PendingLogprobs

    def read(self) -> Iterator[tuple[int, TokenLogprobs]]:
        for (row, num_top), found in zip(self.num_tops.items(), self.pending.read(), strict=True):
            del found.top_token_ids[num_top:], found.top_logprobs[num_top:]
            yield row, found


def start_groups(
    logits: Tensor, tokens: Tensor, num_tops: Sequence[int | None]
) -> list[LogprobGroup]:
    """`start_logprobs` for the rows that ask. None pays for more than twice its own, or a few."""
    by_magnitude: dict[int, dict[int, int]] = {}
    for row, num_top in enumerate(num_tops):
        if num_top is not None:
            by_magnitude.setdefault(max(num_top, _FEW_TOP).bit_length(), {})[row] = num_top
    groups = []
    for own in by_magnitude.values():
        is_every_row = len(own) == len(num_tops)
        rows = slice(None) if is_every_row else to_device(list(own), torch.int64, logits.device)
        pending = start_logprobs(logits[rows], tokens[rows], max(own.values()))
        groups.append(LogprobGroup(own, pending))
    return groups


def start_logprobs(logits: Tensor, tokens: Tensor, num_top: int) -> PendingLogprobs:
    """Compute, for each row, the log-probabilities of its token and of the likeliest ones."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > own).sum(dim=-1) + 1
    best = logprobs.topk(num_top, dim=-1)
    return PendingLogprobs(*map(to_host, (own[:, 0], ranks, best.indices, best.values)))
