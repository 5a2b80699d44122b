"""A step's samples, on their way from the device to the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..ops.invariance import is_batch_invariant
from ..ops.sample_tables import Drawn
from ..scheduler.plan import Sample, StepResult, TokenLogprobs
from ..utils.transfer import to_device, to_host

_FEW_TOP = 31
"""Samples that ask for up to so many of the likeliest tokens form one group, to save launches."""
_MAX_TIE_BREAKS = 32
"""Rows at a time, which bounds the memory of their float64."""


class _Likeliest(NamedTuple):
    """The highest values of samples that ask for about as many."""

    num_tops: Mapping[int, int]
    """How many each asks for, by its index, in the order of the tensors' rows."""
    values: Tensor
    token_ids: Tensor


class PendingSamples(NamedTuple):
    """Its tensors are on the host, and are filled when the step ends."""

    drawn: Tensor
    with_logprobs: Sequence[int]
    """The indices of the samples that ask."""
    likeliest: Sequence[_Likeliest]

    @classmethod
    def start(
        cls, drawn: Tensor, samples: Sequence[Sample], values: Tensor, values_rows: Sequence[int]
    ) -> Self:
        """Start to copy what `ops.sample` has drawn, and to find the likeliest tokens.

        `values` are as `Drawn` means them, with a row for each sample at `values_rows`.
        No sample pays for more than twice as many of those as it asks for, or for a few.
        """
        with_logprobs = [i for i, each in enumerate(samples) if each.params.logprobs is not None]
        by_magnitude: dict[int, dict[int, int]] = {}
        for index in with_logprobs:
            if num_top := samples[index].params.logprobs:
                by_magnitude.setdefault(max(num_top, _FEW_TOP).bit_length(), {})[index] = num_top
        likeliest = []
        for num_tops in by_magnitude.values():
            rows = [values_rows[index] for index in num_tops]
            if rows == list(range(len(rows))):
                own = values[: len(rows)]
            else:
                own = values[to_device(rows, torch.int64, values.device)]
            highest, token_ids = _top_k(own, max(num_tops.values()))
            likeliest.append(_Likeliest(num_tops, to_host(highest), to_host(token_ids)))
        return cls(to_host(drawn[: len(samples)]), with_logprobs, likeliest)

    def read(self, prompt_logprobs: Sequence[Sequence[TokenLogprobs]]) -> StepResult:
        drawn = Drawn(*self.drawn.numpy().T)
        void = np.flatnonzero(~np.isfinite(drawn.best_score)).tolist()
        return StepResult(
            token_ids=drawn.token_id.astype(np.int64).tolist(),
            logprobs=self.read_logprobs() if self.with_logprobs else {},
            prompt_logprobs=prompt_logprobs,
            void_samples={index: float(drawn.best_score[index]) for index in void},
        )

    def read_logprobs(self) -> dict[int, TokenLogprobs]:
        """By the index of each sample that asks."""
        own = Drawn(*self.drawn[self.with_logprobs].T)
        logprobs = _logprobs(own.value, own).tolist()
        found = {
            index: TokenLogprobs(logprob, int(rank), [], [])
            for index, logprob, rank in zip(
                self.with_logprobs, logprobs, own.rank.tolist(), strict=True
            )
        }
        for num_tops, values, token_ids in self.likeliest:
            tops = _logprobs(values, Drawn(*self.drawn[list(num_tops)].split(1, dim=1)))
            rows = zip(num_tops.items(), token_ids.tolist(), tops.tolist(), strict=True)
            for (index, num_top), top_token_ids, top_logprobs in rows:
                found[index].top_token_ids.extend(top_token_ids[:num_top])
                found[index].top_logprobs.extend(top_logprobs[:num_top])
        return found


def _top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`torch.topk`, whose choice among equals follows its batch, and here must not if invariant."""
    if not is_batch_invariant():
        return torch.topk(values, k)
    token_ids = []
    for part in values.split(_MAX_TIE_BREAKS):
        keys = part.float().nan_to_num().double()
        # Lower ids win, by less than the gap between two float32s.
        ids = torch.arange(keys.shape[1], dtype=keys.dtype, device=keys.device)
        keys.addcmul_(keys.abs().clamp_(min=1e-60), ids, value=-(2**-50))
        token_ids.append(keys.topk(k).indices)
    indices = torch.cat(token_ids)
    return values.gather(1, indices), indices


def _logprobs(values: Tensor, drawn: Drawn[Tensor]) -> Tensor:
    logprobs = (values - drawn.max_value) / drawn.temperature - drawn.log_total
    return logprobs.float().masked_fill_(values < drawn.floor, -torch.inf)
