"""Draws tokens on the device. Nothing here waits for it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..scheduler.plan import Sample
from ..utils.transfer import to_device
from .scores import changes_logits, compute_precise_scores, compute_scores

_MAX_ORDINARY = 100
"""Past this, a temperature, a bias or a penalty's factor would cost float32 too many digits."""
_MAX_PRECISE_ROWS = 16
"""Rows in float64 at a time, which bounds their memory."""
_TIE_BREAK = 1e-9
"""Too small to matter to a probability, and large enough for float64 to see."""


class Drawn(NamedTuple):
    """A token for each row. It is always a valid input, but may mean nothing."""

    token_ids: Tensor
    best_scores: Tensor
    """Finite where the token is good: -inf if all are ruled out, and else the logits overflowed."""


def sample(logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor) -> Drawn:
    """One token for each row of logits, which are left as they are."""
    drawn = _sample_in_float32(logits, samples, previous_token_ids)
    vocab_size = logits.shape[1]
    extreme = [row for row, each in enumerate(samples) if _is_extreme(each, vocab_size)]
    for start in range(0, len(extreme), _MAX_PRECISE_ROWS):
        part = extreme[start : start + _MAX_PRECISE_ROWS]
        rows = to_device(part, torch.int64, logits.device)
        again = _sample_in_float64(logits[rows], [samples[row] for row in part], previous_token_ids)
        drawn.token_ids[rows] = again.token_ids
        drawn.best_scores[rows] = again.best_scores.to(drawn.best_scores.dtype)
    return drawn


def _is_extreme(each: Sample, vocab_size: int) -> bool:
    """Whether float32 could give this row a wrong draw."""
    params = each.params
    is_ordinary = 1 / _MAX_ORDINARY <= params.repetition_penalty <= _MAX_ORDINARY
    if params.temperature > _MAX_ORDINARY or not is_ordinary:
        return True
    if not params.logit_bias:
        return False
    biases = params.logit_bias.values()
    # A huge negative bias is simply a ban, unless it may fall on every token that is allowed.
    may_fall_on_all = (
        each.grammar_bitmask or len(biases) + len(each.banned_token_ids) > vocab_size / 2
    )
    return max(map(abs, biases) if may_fall_on_all else biases) > _MAX_ORDINARY


def _sample_in_float32(
    logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor
) -> Drawn:
    is_changed = any(map(changes_logits, samples))
    scores = compute_scores(logits, samples, previous_token_ids) if is_changed else logits
    best_scores, token_ids = scores.max(dim=-1)  # NaN counts as the largest
    if random_rows := [row for row, each in enumerate(samples) if not each.params.is_greedy]:
        rows = to_device(random_rows, torch.int64, logits.device)
        chosen = [samples[row] for row in random_rows]
        temperatures = [float(each.params.temperature) for each in chosen]
        token_ids[rows] = _draw(scores[rows].float(), temperatures, chosen)
    return Drawn(token_ids, _with_overflows(best_scores, logits) if is_changed else best_scores)


def _sample_in_float64(
    logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor
) -> Drawn:
    scores = compute_precise_scores(logits, samples, previous_token_ids)
    best_scores, best_ids = scores.max(dim=-1)
    settings = [(each.params.is_greedy, float(each.params.temperature)) for each in samples]
    is_greedy, temperature = to_device(settings, torch.float64, logits.device).T
    shortfall = best_scores[:, None] - scores
    # The second term keeps the tokens in order for top_k, top_p and min_p, at a temperature so
    # high that all their weights would round to 1.
    tempered = -shortfall / temperature[:, None] - _TIE_BREAK * shortfall.log1p()
    token_ids = torch.where(is_greedy > 0, best_ids, _draw(tempered, [1.0] * len(samples), samples))
    best_scores.masked_fill_(best_scores.isfinite(), 0)  # so that they stay finite in fewer bits
    return Drawn(token_ids, _with_overflows(best_scores, logits))


def _with_overflows(best_scores: Tensor, logits: Tensor) -> Tensor:
    """NaN for each row whose logits have overflowed, even if only at a token that is ruled out."""
    return best_scores + 0 * logits.amax(dim=-1)


def _draw(scores: Tensor, temperatures: Sequence[float], samples: Sequence[Sample]) -> Tensor:
    """Invert each row's distribution at its own random number, so no row depends on another."""
    vocab_size = scores.shape[1]
    top_ks = [s.params.top_k if 0 < s.params.top_k < vocab_size else vocab_size for s in samples]
    settings = [
        (temperature, each.params.min_p, top_k, each.params.top_p, each.uniform)
        for each, temperature, top_k in zip(samples, temperatures, top_ks, strict=True)
    ]
    columns = to_device(settings, torch.float64, scores.device).split(1, dim=1)
    temperature, min_p, top_k, top_p, uniform = columns
    # Probabilities, scaled so that the likeliest token has 1.
    weights = ((scores - scores.amax(dim=-1, keepdim=True)) / temperature.to(scores.dtype)).exp_()
    floor = min_p.to(scores.dtype)
    if min(top_ks) < vocab_size or any(each.params.top_p < 1 for each in samples):
        ranked = weights.sort(dim=-1, descending=True).values
        floor = floor.maximum(ranked.gather(1, top_k.long() - 1))
        mass = ranked.masked_fill(ranked < floor, 0).cumsum(dim=-1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=vocab_size - 1)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, last)), floor)
    mass = weights.masked_fill_(weights < floor, 0).cumsum(dim=-1, dtype=torch.float64)
    token_ids = torch.searchsorted(mass, uniform * mass[:, -1:], right=True)
    # Only a row of NaN gets past the end, and its token must still be a valid input.
    return token_ids.remainder_(vocab_size).squeeze(1)
