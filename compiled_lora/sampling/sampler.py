"""Draws tokens on the device. Nothing here waits for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.inputs import resolve_placeholders
from ..scheduler.plan import Sample
from ..utils.transfer import to_device


def sample(logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor) -> Tensor:
    """One token for each row of logits, which are left as they are."""
    if any(map(_changes_logits, samples)):
        logits = logits.to(torch.float32, copy=True)
        _apply_biases(logits, samples)
        _apply_penalties(logits, samples, previous_token_ids)
        _apply_grammars(logits, samples)
    token_ids = logits.argmax(dim=-1)
    if drawn := [row for row, each in enumerate(samples) if not each.params.is_greedy]:
        rows = to_device(drawn, torch.int64, logits.device)
        token_ids[rows] = _draw(logits[rows].float(), [samples[row] for row in drawn])
    return token_ids


def _changes_logits(each: Sample) -> bool:
    has_penalties = each.prompt_token_ids or each.output_token_ids
    return bool(
        has_penalties or each.banned_token_ids or each.grammar_bitmask or each.params.logit_bias
    )


def _apply_biases(logits: Tensor, samples: Sequence[Sample]) -> None:
    by_cell: dict[int, float] = {}
    for row, each in enumerate(samples):
        banned = dict.fromkeys(each.banned_token_ids, -torch.inf)
        for token_id, bias in {**(each.params.logit_bias or {}), **banned}.items():
            # A bias that overflowed float32 would turn the row's probabilities into NaN.
            by_cell[row * logits.shape[1] + token_id] = min(bias, 1e30)
    if by_cell:
        cells = to_device(list(by_cell), torch.int64, logits.device)
        logits.view(-1)[cells] += to_device(list(by_cell.values()), torch.float32, logits.device)


def _apply_penalties(logits: Tensor, samples: Sequence[Sample], previous_token_ids: Tensor) -> None:
    """Repetition counts the prompt too; frequency and presence count only the output."""
    penalised = [row for row, each in enumerate(samples) if each.params.has_penalties]
    if not penalised:
        return
    chosen = [samples[row] for row in penalised]
    device = logits.device
    vocab_size = logits.shape[1]

    def count_tokens(histories: Sequence[Sequence[int]]) -> Tensor:
        owners = np.repeat(np.arange(len(histories)), [len(tokens) for tokens in histories])
        rows, token_ids = to_device(
            np.stack([owners, np.concatenate(histories)]), torch.int64, device
        )
        cells = rows * vocab_size + resolve_placeholders(token_ids, previous_token_ids)
        counts = torch.zeros(len(histories), vocab_size, dtype=torch.int32, device=device)
        counts.view(-1).scatter_add_(0, cells, torch.ones_like(cells, dtype=torch.int32))
        return counts

    in_prompt = count_tokens([each.prompt_token_ids for each in chosen])
    in_output = count_tokens([each.output_token_ids for each in chosen])
    factors = [
        (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        for params in (each.params for each in chosen)
    ]
    repetition, frequency, presence = to_device(factors, torch.float32, device).split(1, dim=1)
    rows = to_device(penalised, torch.int64, device)
    scores = logits[rows]
    repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(in_prompt + in_output > 0, repeated, scores)
    logits[rows] = scores - frequency * in_output - presence * (in_output > 0)


def _apply_grammars(logits: Tensor, samples: Sequence[Sample]) -> None:
    constrained = [row for row, each in enumerate(samples) if each.grammar_bitmask]
    if not constrained:
        return
    device = logits.device
    vocab_size = logits.shape[1]
    num_bytes = -(-vocab_size // 8)
    bitmasks = (
        samples[row].grammar_bitmask[:num_bytes].ljust(num_bytes, b"\0") for row in constrained
    )
    packed = np.frombuffer(bytearray().join(bitmasks), np.uint8).reshape(-1, num_bytes, 1)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (to_device(packed, torch.uint8, device) >> shifts & 1).flatten(1)
    rows = to_device(constrained, torch.int64, device)
    logits[rows] = logits[rows].masked_fill(bits[:, :vocab_size] == 0, -torch.inf)


def _draw(logits: Tensor, samples: Sequence[Sample]) -> Tensor:
    """Invert each row's distribution at its own random number, so no row depends on another."""
    vocab_size = logits.shape[1]
    top_ks = [s.params.top_k if 0 < s.params.top_k < vocab_size else vocab_size for s in samples]
    settings = [
        (each.params.temperature, each.params.min_p, top_k, each.params.top_p, each.uniform)
        for each, top_k in zip(samples, top_ks, strict=True)
    ]
    columns = to_device(settings, torch.float64, logits.device).split(1, dim=1)
    temperature, min_p, top_k, top_p, uniform = columns
    # Probabilities, scaled so that the likeliest token has 1.
    weights = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature.float()).exp_()
    floor = min_p.float()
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
