"""Turns logits into the scores that tokens are drawn by: biases, penalties and masks."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..model.inputs import resolve_placeholders
from ..scheduler.plan import Sample
from ..utils.transfer import to_device

_MAX_REPETITION = 1e260
"""No logit overflows float64 when it is multiplied by this."""
_MAX_BIAS = 1e307
"""Nor does the difference of two biases."""


def changes_logits(each: Sample) -> bool:
    has_penalties = each.prompt_token_ids or each.output_token_ids
    return bool(
        has_penalties or each.banned_token_ids or each.grammar_bitmask or each.params.logit_bias
    )


def compute_scores(logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor) -> Tensor:
    """The scores in float32. A token that is ruled out has -inf."""
    scores = logits.to(torch.float32, copy=True)
    _add_biases(scores, samples)
    if penalised := [row for row, each in enumerate(samples) if each.params.has_penalties]:
        rows = to_device(penalised, torch.int64, scores.device)
        own = scores[rows]
        penalties = _Penalties.of([samples[row] for row in penalised], own, previous_token_ids)
        scores[rows] = penalties.subtract(penalties.scale(own, own > 0))
    _apply_grammars(scores, samples)
    return scores


def compute_precise_scores(
    logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor
) -> Tensor:
    """The same scores in float64, each row less a constant, for settings of any size.

    Biases count from that of the best token, or a huge one would swallow its token's logit.
    """
    scores = logits.to(torch.float64, copy=True)
    biases = torch.zeros_like(scores)
    _add_biases(biases, samples)
    _apply_grammars(biases, samples)
    is_ruled_out = (scores + biases).isneginf()
    is_positive = scores + biases > 0
    penalties = _Penalties.of(samples, scores, previous_token_ids)
    scores = penalties.subtract(penalties.scale(scores, is_positive))
    scores.masked_fill_(is_ruled_out, -torch.inf)
    biases = penalties.scale(biases, is_positive).clamp_(-_MAX_BIAS, _MAX_BIAS)
    best = (scores + biases).argmax(dim=-1, keepdim=True)
    return scores + (biases - biases.gather(1, best))


class _Penalties(NamedTuple):
    """Repetition counts the prompt too; frequency and presence count only the output."""

    is_repeated: Tensor
    output_counts: Tensor
    repetition: Tensor
    frequency: Tensor
    presence: Tensor

    @classmethod
    def of(cls, samples: Sequence[Sample], scores: Tensor, previous_token_ids: Tensor) -> Self:
        """The penalties for these samples' rows of scores."""
        device = scores.device

        def count_tokens(histories: Sequence[Sequence[int]]) -> Tensor:
            owners = np.repeat(np.arange(len(histories)), [len(tokens) for tokens in histories])
            rows, token_ids = to_device(
                np.stack([owners, np.concatenate(histories)]), torch.int64, device
            )
            cells = rows * scores.shape[1] + resolve_placeholders(token_ids, previous_token_ids)
            counts = torch.zeros(scores.shape, dtype=torch.int32, device=device)
            counts.view(-1).scatter_add_(0, cells, torch.ones_like(cells, dtype=torch.int32))
            return counts

        in_prompt = count_tokens([each.prompt_token_ids for each in samples])
        in_output = count_tokens([each.output_token_ids for each in samples])
        factors = [
            (
                min(max(float(params.repetition_penalty), 1 / _MAX_REPETITION), _MAX_REPETITION),
                params.frequency_penalty,
                params.presence_penalty,
            )
            for params in (each.params for each in samples)
        ]
        columns = to_device(factors, scores.dtype, device).split(1, dim=1)
        return cls(in_prompt + in_output > 0, in_output, *columns)

    def scale(self, scores: Tensor, is_positive: Tensor) -> Tensor:
        repeated = torch.where(is_positive, scores / self.repetition, scores * self.repetition)
        return torch.where(self.is_repeated, repeated, scores)

    def subtract(self, scores: Tensor) -> Tensor:
        counts = self.output_counts
        return scores - self.frequency * counts - self.presence * (counts > 0)


def _add_biases(scores: Tensor, samples: Sequence[Sample]) -> None:
    by_cell: dict[int, float] = {}
    for row, each in enumerate(samples):
        banned = dict.fromkeys(each.banned_token_ids, -torch.inf)
        for token_id, bias in {**(each.params.logit_bias or {}), **banned}.items():
            by_cell[row * scores.shape[1] + int(token_id)] = float(bias)
    if by_cell:
        cells = to_device(list(by_cell), torch.int64, scores.device)
        scores.view(-1)[cells] += to_device(list(by_cell.values()), scores.dtype, scores.device)


def _apply_grammars(scores: Tensor, samples: Sequence[Sample]) -> None:
    constrained = [row for row, each in enumerate(samples) if each.grammar_bitmask]
    if not constrained:
        return
    device = scores.device
    vocab_size = scores.shape[1]
    num_bytes = -(-vocab_size // 8)
    bitmasks = (
        samples[row].grammar_bitmask[:num_bytes].ljust(num_bytes, b"\0") for row in constrained
    )
    packed = np.frombuffer(bytearray().join(bitmasks), np.uint8).reshape(-1, num_bytes, 1)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (to_device(packed, torch.uint8, device) >> shifts & 1).flatten(1)
    rows = to_device(constrained, torch.int64, device)
    scores[rows] = scores[rows].masked_fill(bits[:, :vocab_size] == 0, -torch.inf)
