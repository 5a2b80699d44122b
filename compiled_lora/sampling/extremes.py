"""Draws in float64, for the rare settings that are too large or too small for float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.sample import draw, penalize_output, penalize_repeats, truncate
from ..ops.sample_tables import Settings
from ..scheduler.plan import Sample

_MAX_ORDINARY = 100
"""Past this, a temperature, a bias or a penalty's factor would cost float32 too many digits."""
_MAX_REPETITION = 1e260
"""No logit overflows float64 when it is multiplied by this."""
_MAX_BIAS = 1e307
"""Nor does the difference of two biases."""
_TIE_BREAK = 1e-9
"""Too small to matter to a probability, and large enough for float64 to see."""


class PreciseDraws(NamedTuple):
    """float32, with a row for each sample and a column for each token."""

    biases: Tensor
    """They rule out all but the token drawn, or all if none can be."""
    logprobs: Tensor
    """Of the distribution that it was drawn from."""


def is_extreme(each: Sample, vocab_size: int, has_bitmask: bool = False) -> bool:
    """Whether float32 could give this sample a wrong draw."""
    params = each.params
    is_ordinary = 1 / _MAX_ORDINARY <= params.repetition_penalty <= _MAX_ORDINARY
    if params.temperature > _MAX_ORDINARY or not is_ordinary:
        return True
    if not params.logit_bias:
        return False
    biases = params.logit_bias.values()
    # A huge negative bias is simply a ban, unless it may fall on every token that is allowed.
    may_fall_on_all = has_bitmask or len(biases) + len(each.banned_token_ids) > vocab_size / 2
    return max(map(abs, biases) if may_fall_on_all else biases) > _MAX_ORDINARY


def draw_precisely(
    logits: Tensor, biases: Tensor, counts: Tensor, own: Settings[Tensor]
) -> PreciseDraws:
    """Draw a token for each row. `biases` are float64, with -inf for each token ruled out."""
    scores = _scores(logits.double(), biases, counts, own)
    best_scores, best_ids = scores.max(dim=-1, keepdim=True)
    shortfall = best_scores - scores
    # The second term lets min_p tell the best token from the rest, at a temperature so high that
    # all their weights would round to 1.
    tempered = -shortfall / own.temperature - _TIE_BREAK * shortfall.log1p()
    weights = truncate(scores, tempered.exp_(), own)
    is_random = own.temperature > 0
    token_ids = torch.where(is_random, draw(weights, own)[:, None], best_ids)
    forcing = torch.full_like(scores, -torch.inf, dtype=torch.float32).scatter_(1, token_ids, 0)
    logprobs = torch.where(is_random, weights.log_(), scores).log_softmax(dim=-1).float()
    return PreciseDraws(forcing.masked_fill_(~best_scores.isfinite(), -torch.inf), logprobs)


def _scores(logits: Tensor, biases: Tensor, counts: Tensor, own: Settings[Tensor]) -> Tensor:
    """Each row less a constant: biases count from the best token's, lest one swallow its logit."""
    repetition = own.repetition_penalty.clamp(1 / _MAX_REPETITION, _MAX_REPETITION)
    own = own._replace(repetition_penalty=repetition)
    is_ruled_out = (logits + biases).isneginf()
    is_positive = logits + biases > 0
    scores = penalize_output(penalize_repeats(logits, is_positive, counts, own), counts, own)
    scores.masked_fill_(is_ruled_out, -torch.inf)
    biases = penalize_repeats(biases, is_positive, counts, own).clamp_(-_MAX_BIAS, _MAX_BIAS)
    best = (scores + biases).argmax(dim=-1, keepdim=True)
    return scores + (biases - biases.gather(1, best))
