"""A prompt's log-probabilities, computed on the device and read once the step has ended."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..scheduler.plan import TokenLogprobs
from ..utils.transfer import to_host


class PendingLogprobs(NamedTuple):
    """The fields of `TokenLogprobs` for many rows, on their way to the host."""

    logprobs: Tensor
    ranks: Tensor
    top_token_ids: Tensor
    top_logprobs: Tensor

    def read(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*(t.tolist() for t in self), strict=True)]


def start_logprobs(logits: Tensor, tokens: Tensor, num_top: int) -> PendingLogprobs:
    """Compute, for each row, the log-probabilities of its token and of the likeliest ones."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > own).sum(dim=-1) + 1
    best = logprobs.topk(num_top, dim=-1)
    return PendingLogprobs(*map(to_host, (own[:, 0], ranks, best.indices, best.values)))
