"""Draws tokens on the device. Nothing here waits for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.decoder import resolve_tokens
from ..step import Sample
from ..transfer import to_device


def sample(logits: Tensor, samples: Sequence[Sample], previous: Tensor) -> Tensor:
    """One token for each row of logits. `previous` is the last step's tokens."""
    if any(s.banned or s.output or s.prompt or s.allowed or s.params.logit_bias for s in samples):
        logits = logits.to(torch.float32, copy=True)
        _add_biases(logits, samples)
        _penalise(logits, samples, previous)
        _constrain(logits, samples)
    tokens = logits.argmax(dim=-1)
    if drawn := [row for row, s in enumerate(samples) if not s.params.is_greedy]:
        rows = to_device(drawn, torch.int64, logits.device)
        tokens[rows] = _draw(logits[rows].float(), [samples[row] for row in drawn])
    return tokens


def _add_biases(logits: Tensor, samples: Sequence[Sample]) -> None:
    biases: dict[int, float] = {}
    for row, s in enumerate(samples):
        entries = {**(s.params.logit_bias or {}), **dict.fromkeys(s.banned, -torch.inf)}
        # A bias that overflowed float32 would turn the row's probabilities into NaN.
        biases |= {row * logits.shape[1] + t: min(bias, 1e30) for t, bias in entries.items()}
    if biases:
        cells = to_device(list(biases), torch.int64, logits.device)
        logits.view(-1)[cells] += to_device(list(biases.values()), torch.float32, logits.device)


def _penalise(logits: Tensor, samples: Sequence[Sample], previous: Tensor) -> None:
    """Repetition counts the prompt too; frequency and presence count only the output."""
    penalised = [row for row, s in enumerate(samples) if s.params.has_penalties]
    if not penalised:
        return
    chosen, device = [samples[row] for row in penalised], logits.device

    def counts(histories: Sequence[Sequence[int]]) -> Tensor:
        owners = np.repeat(np.arange(len(histories)), [len(tokens) for tokens in histories])
        pairs = to_device(np.stack([owners, np.concatenate(histories)]), torch.int64, device)
        cells = pairs[0] * logits.shape[1] + resolve_tokens(pairs[1], previous)
        total = torch.zeros(len(histories), logits.shape[1], dtype=torch.int32, device=device)
        total.view(-1).scatter_add_(0, cells, torch.ones_like(cells, dtype=torch.int32))
        return total

    in_prompt, in_output = counts([s.prompt for s in chosen]), counts([s.output for s in chosen])
    factors = [
        (s.params.repetition_penalty, s.params.frequency_penalty, s.params.presence_penalty)
        for s in chosen
    ]
    repetition, frequency, presence = to_device(factors, torch.float32, device).split(1, dim=1)
    rows = to_device(penalised, torch.int64, device)
    scores = logits[rows]
    repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(in_prompt + in_output > 0, repeated, scores)
    logits[rows] = scores - frequency * in_output - presence * (in_output > 0)


def _constrain(logits: Tensor, samples: Sequence[Sample]) -> None:
    if not (constrained := [row for row, s in enumerate(samples) if s.allowed]):
        return
    size, device = -(-logits.shape[1] // 8), logits.device
    packed = bytearray().join(samples[row].allowed[:size].ljust(size, b"\0") for row in constrained)
    masks = to_device(np.frombuffer(packed, np.uint8).reshape(-1, size, 1), torch.uint8, device)
    bits = (masks >> torch.arange(8, dtype=torch.uint8, device=device) & 1).flatten(1)
    rows = to_device(constrained, torch.int64, device)
    logits[rows] = logits[rows].masked_fill(bits[:, : logits.shape[1]] == 0, -torch.inf)


def _draw(logits: Tensor, samples: Sequence[Sample]) -> Tensor:
    """Invert each row's distribution at its own random number, so no row depends on another."""
    vocabulary = logits.shape[1]
    settings = [
        (p.temperature, p.min_p, p.top_k if 0 < p.top_k < vocabulary else vocabulary, p.top_p, u)
        for p, u in ((s.params, s.uniform) for s in samples)
    ]
    columns = to_device(settings, torch.float64, logits.device).split(1, dim=1)
    temperature, min_p, top_k, top_p, uniform = columns
    # Probabilities, scaled so that the likeliest token has 1.
    weights = ((logits - logits.amax(dim=-1, keepdim=True)) / temperature.float()).exp_()
    floor = min_p.float()
    if any(row[2] < vocabulary or row[3] < 1 for row in settings):
        ranked = weights.sort(dim=-1, descending=True).values
        floor = floor.maximum(ranked.gather(1, top_k.long() - 1))
        mass = ranked.masked_fill(ranked < floor, 0).cumsum(dim=-1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=vocabulary - 1)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, last)), floor)
    mass = weights.masked_fill_(weights < floor, 0).cumsum(dim=-1, dtype=torch.float64)
    tokens = torch.searchsorted(mass, uniform * mass[:, -1:], right=True)
    # Only a row of NaN gets past the end, and its token must still be a valid input.
    return tokens.remainder_(vocabulary).squeeze(1)
