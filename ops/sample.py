"""The sampler: from each row of logits to a token, with its log-probability.

    score   the logit plus its bias, penalised, or -inf if a bitmask rules the token out
    weight  exp((score - best score) / temperature)
    floor   the lowest score that min-p, then top-k, then top-p keep. Ties at it are all kept

The token is the first, in the order of ids, at which the kept weights add up to more than
`uniform` times their total. So a sample depends on no other, and on no generator's state.
"""

import torch
from torch import Tensor

from .sample_tables import IN_OUTPUT, IN_PROMPT, Drawn, Settings


@torch.library.custom_op("compiled_lora::sample", mutates_args=("sampled_token_ids", "counts"))
def sample(
    logits: Tensor,
    settings: Tensor,
    step_token_ids: Tensor,
    sampled_token_ids: Tensor,
    counts: Tensor,
    biases: Tensor,
    bitmasks: Tensor,
) -> tuple[Tensor, Tensor]:
    """A row of `Drawn` for each row of `Settings`. Its launches are the same whatever those hold.

    Also returns float32 [samples, vocabulary], with the scores of each sample that `is_processed`.

    Args:
        logits: [rows, vocabulary].
        settings: float64 [samples, columns].
        step_token_ids: int32. An id of -1 - i stands for `sampled_token_ids[i]`.
        sampled_token_ids: int64. The tokens of the step before, which this step's then replace.
        counts: int32 [slots, tokens], of `IN_PROMPT` and `IN_OUTPUT`. Later tokens count 0.
        biases: float32 [rows, vocabulary].
        bitmasks: int32 [rows, vocabulary / 32], with a bit for each allowed token, lowest first.
    """
    arguments = (logits, settings, step_token_ids, sampled_token_ids, counts, biases, bitmasks)
    if logits.is_cuda:
        from .kernels import sample as kernels

        return kernels.sample(*arguments)
    return _sample(*arguments)


@sample.register_fake
def _(logits: Tensor, settings: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    scores = logits.new_empty(settings.shape[0], logits.shape[1], dtype=torch.float32)
    return settings.new_empty(settings.shape[0], len(Drawn._fields)), scores


def columns_of(settings: Tensor) -> Settings[Tensor]:
    """Each setting as [samples, 1]."""
    return Settings(*settings.split(1, dim=1))


def current_counts(
    own: Settings[Tensor],
    max_uncounted: int,
    step_token_ids: Tensor,
    sampled_token_ids: Tensor,
    counts: Tensor,
) -> Tensor:
    """Each sample's counts with its uncounted tokens added, or zeros if it has no slot."""
    slots = own.count_slot.long()
    current = counts[slots[:, 0].clamp(min=0)] * (slots >= 0)
    ages = torch.arange(max_uncounted, device=counts.device)
    is_new = ages < own.num_uncounted
    token_ids = step_token_ids[(own.step_row.long() - ages).clamp(min=0)].long()
    sampled = sampled_token_ids[(-1 - token_ids).clamp(min=0)]
    token_ids = torch.where(token_ids < 0, sampled, token_ids)
    return current.scatter_add_(1, token_ids * is_new, is_new.int() * IN_OUTPUT)


def penalize_repeats(
    scores: Tensor, is_positive: Tensor, counts: Tensor, own: Settings[Tensor]
) -> Tensor:
    """Apply the repetition penalty, which counts the prompt too."""
    penalty = own.repetition_penalty.to(scores.dtype)
    penalized = torch.where(is_positive, scores / penalty, scores * penalty)
    return torch.where(counts >= IN_PROMPT, penalized, scores)


def penalize_output(scores: Tensor, counts: Tensor, own: Settings[Tensor]) -> Tensor:
    """Apply the frequency and presence penalties, which count only the answer."""
    times = counts // IN_OUTPUT
    scores = scores - own.frequency_penalty.to(scores.dtype) * times
    return scores - own.presence_penalty.to(scores.dtype) * (times > 0)


def fit_counts(counts: Tensor, vocab_size: int) -> Tensor:
    """These rows of counts, with a column for each token."""
    return torch.nn.functional.pad(counts, (0, vocab_size - counts.shape[1]))


def unpack_bitmasks(bitmasks: Tensor, vocab_size: int) -> Tensor:
    """Whether each token is allowed."""
    shifts = torch.arange(32, dtype=torch.int32, device=bitmasks.device)
    return (bitmasks[:, :, None] >> shifts & 1).flatten(1)[:, :vocab_size].bool()


def truncate(
    scores: Tensor, weights: Tensor, own: Settings[Tensor], *, has_ranks: bool = True
) -> Tensor:
    """Weights, whose largest is 1, with zeros below the floor. `has_ranks`: any has top-k or -p."""
    vocab_size = weights.shape[1]
    weights = weights.masked_fill(weights < own.min_p.to(weights.dtype), 0)
    if has_ranks:
        # By scores, since the weights of two that differ may round to the same number.
        ranked, order = scores.sort(dim=-1, descending=True)
        weights.masked_fill_(scores < ranked.gather(1, (own.top_k.long() - 1) % vocab_size), 0)
        mass = weights.gather(1, order).cumsum(dim=-1, dtype=torch.float64)
        last = torch.searchsorted(mass, own.top_p * mass[:, -1:]).clamp_(max=vocab_size - 1)
        weights.masked_fill_((scores < ranked.gather(1, last)) & (own.top_p < 1), 0)
    return weights


def draw(weights: Tensor, own: Settings[Tensor]) -> Tensor:
    """A token for each row of weights."""
    mass = weights.cumsum(dim=-1, dtype=torch.float64)
    token_ids = torch.searchsorted(mass, own.uniform * mass[:, -1:], right=True)
    # Only a row of NaN gets past the end, and its token must still be a valid input.
    return token_ids.remainder_(weights.shape[1]).squeeze(1)


def _sample(
    logits: Tensor,
    settings: Tensor,
    step_token_ids: Tensor,
    sampled_token_ids: Tensor,
    counts: Tensor,
    biases: Tensor,
    bitmasks: Tensor,
) -> tuple[Tensor, Tensor]:
    """`sample` in plain PyTorch. Each stage takes only the samples that ask for it."""
    table = settings.new_zeros(len(settings), len(Drawn._fields))
    wanted = _where(columns_of(settings).is_wanted > 0)
    settings = settings[wanted]
    own = columns_of(settings)
    logits = logits.index_select(0, own.logits_row[:, 0].long())
    vocab_size = logits.shape[1]

    is_changed = bool(((own.bias_row >= 0) | (own.count_slot >= 0) | (own.bitmask_row >= 0)).any())
    scores = logits.to(torch.float32, copy=True) if is_changed else logits
    if len(rows := _where(own.bias_row >= 0)):
        scores[rows] += biases[own.bias_row[rows, 0].long()]
    if len(rows := _where(own.count_slot >= 0)):
        penalized = columns_of(settings[rows])
        max_uncounted = int(penalized.num_uncounted.max())
        seen = current_counts(penalized, max_uncounted, step_token_ids, sampled_token_ids, counts)
        saved = _where(penalized.saves_counts > 0)
        counts[penalized.count_slot[saved, 0].long()] = seen[saved]
        seen = fit_counts(seen, vocab_size)
        scaled = penalize_repeats(scores[rows], scores[rows] > 0, seen, penalized)
        scores[rows] = penalize_output(scaled, seen, penalized)
    if len(rows := _where(own.bitmask_row >= 0)):
        is_allowed = unpack_bitmasks(bitmasks[own.bitmask_row[rows, 0].long()], vocab_size)
        scores[rows] = scores[rows].where(is_allowed, -torch.inf)

    best_scores, token_ids = scores.max(dim=-1)  # NaN counts as the largest
    max_logits = logits.amax(dim=-1) if is_changed else best_scores
    is_processed = own.is_processed[:, 0] > 0
    is_random = own.temperature[:, 0] > 0
    log_totals, floors = torch.zeros(len(logits)), torch.full((len(logits),), -torch.inf)
    if len(rows := _where(own.temperature > 0)):
        random = columns_of(settings[rows])
        own_scores = scores[rows].float()
        weights = (own_scores - best_scores[rows, None]).div_(random.temperature.float()).exp_()
        has_ranks = bool(((random.top_k > 0) | (random.top_p < 1)).any())
        kept = truncate(own_scores, weights, random, has_ranks=has_ranks)
        token_ids[rows] = draw(kept, random)
        if len(tempered := _where(random.is_processed > 0)):
            log_totals[rows[tempered]] = kept[tempered].sum(dim=-1).log()
            is_cut = kept[tempered] < weights[tempered]
            lowest = own_scores[tempered].masked_fill(kept[tempered] == 0, torch.inf).amin(dim=-1)
            floors[rows[tempered]] = lowest.where(is_cut.any(dim=-1), -torch.inf)
    sampled_token_ids[wanted] = token_ids

    all_scores = logits.new_empty(len(table), vocab_size, dtype=torch.float32)
    all_scores[wanted[is_processed]] = scores[is_processed].float()
    own_values, ranks = torch.zeros(len(logits)), torch.zeros_like(token_ids)
    for values, is_of_these in ((logits, ~is_processed), (scores, is_processed)):
        if len(rows := _where((own.wants_logprob > 0) & is_of_these[:, None])):
            values = values[rows].float()
            own_values[rows] = values.gather(1, token_ids[rows, None])[:, 0]
            ranks[rows] = (values > own_values[rows, None]).sum(dim=-1) + 1
            whole = -values.log_softmax(dim=-1).amax(dim=-1)
            log_totals[rows] = log_totals[rows].where((is_processed & is_random)[rows], whole)
    drawn = Drawn(
        token_id=token_ids,
        best_score=best_scores.where(max_logits.isfinite(), torch.nan),
        value=own_values,
        rank=ranks,
        max_value=best_scores.float().where(is_processed, max_logits.float()),
        temperature=own.temperature[:, 0].where(is_processed & is_random, 1),
        log_total=log_totals,
        floor=floors,
    )
    table[wanted] = torch.stack([column.double() for column in drawn], dim=1)
    return table, all_scores


def _where(column: Tensor) -> Tensor:
    """The rows at which a column is true."""
    return column.nonzero()[:, 0]
