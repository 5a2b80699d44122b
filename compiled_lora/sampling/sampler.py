"""Turns a step's samples into the arguments of `ops.sample`. Nothing here waits for the device."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..api.sampling_params import SamplingParams
from ..ops.sample import columns_of, current_counts, fit_counts, sample, unpack_bitmasks
from ..ops.sample_tables import Drawn, Settings
from ..scheduler.plan import Bitmasks, Sample
from ..utils.transfer import to_device
from .counts import TokenCounts
from .extremes import PreciseDraws, draw_precisely, is_extreme
from .pending import PendingSamples

_MAX_PRECISE_ROWS = 16
"""Rows in float64 at a time, which bounds their memory."""
_NO_ROW = -1
_FORCED = {
    "temperature": 0,
    "bitmask_row": _NO_ROW,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
"""The settings of a sample whose bias allows only the token that it has drawn in float64."""


class Sampled(NamedTuple):
    """What `ops.sample` returns."""

    drawn: Tensor
    scores: Tensor


class Sampler:
    """Draws a step's tokens: in its CUDA graph if their settings say all, and else after it."""

    def __init__(
        self,
        vocab_size: int,
        num_count_slots: int,
        sampled_token_ids: Tensor,
        *,
        processes_logprobs: bool = False,
    ) -> None:
        """Each draw leaves its tokens in `sampled_token_ids`, for the next step's placeholders."""
        self._processes_logprobs = processes_logprobs
        self.counts = TokenCounts(num_count_slots, vocab_size, sampled_token_ids.device)
        self._vocab_size = vocab_size
        self._sampled_token_ids = sampled_token_ids

    def settings_for_graph(self, samples: Sequence[Sample]) -> NDArray[np.float64] | None:
        """What `sample_in_graph` takes, or None if a sample needs more than a graph holds."""
        for each in samples:
            if _has_biases(each) or is_extreme(each, self._vocab_size):
                return None
        if self.counts.has_moved and any(each.params.has_penalties for each in samples):
            return None
        rows = [each.row for each in samples]
        return _table(_settings(samples, rows, self._vocab_size, self._processes_logprobs))

    def sample_in_graph(self, logits: Tensor, settings: Tensor, step_token_ids: Tensor) -> Sampled:
        """Draw from a row of logits for each row of the step."""
        biases = logits.new_empty(0, 0, dtype=torch.float32)
        return self._sample(logits, settings, step_token_ids, biases, _pack([], logits))

    def sample(
        self, logits: Tensor, samples: Sequence[Sample], step_token_ids: Tensor, bitmasks: Bitmasks
    ) -> Sampled:
        """Draw from a row of logits for each sample."""
        vocab_size = logits.shape[1]
        settings = _settings(samples, range(len(samples)), vocab_size, self._processes_logprobs)
        for row, index in enumerate(bitmasks):
            settings.bitmask_row[index] = row
        packed = _pack(list(bitmasks.values()), logits)

        extreme = []
        biased: dict[Hashable, tuple[int, Sample]] = {}
        for index, each in enumerate(samples):
            if is_extreme(each, vocab_size, index in bitmasks):
                extreme.append(index)
            elif _has_biases(each):
                key = (id(each.params.logit_bias), *each.banned_token_ids)
                settings.bias_row[index], _ = biased.setdefault(key, (len(biased), each))
        biases = logits.new_zeros(len(biased) + len(extreme), vocab_size, dtype=torch.float32)
        _write_biases(biases, [each for _, each in biased.values()])

        precise_logprobs = []
        for start in range(0, len(extreme), _MAX_PRECISE_ROWS):
            part = extreme[start : start + _MAX_PRECISE_ROWS]
            table = to_device(_table(settings)[part], torch.float64, logits.device)
            first_row = len(biased) + start
            draws = self._draw_precisely(
                logits, [samples[index] for index in part], table, step_token_ids, packed
            )
            biases[first_row : first_row + len(part)] = draws.biases
            if self._processes_logprobs:
                precise_logprobs.append(draws.logprobs)
        for row, index in enumerate(extreme, len(biased)):
            for name, value in (_FORCED | {"bias_row": row}).items():
                getattr(settings, name)[index] = value

        table = to_device(_table(settings), torch.float64, logits.device)
        sampled = self._sample(logits, table, step_token_ids, biases, packed)
        if precise_logprobs:
            _replace_scores(sampled, extreme, torch.cat(precise_logprobs))
        return sampled

    def start_reading(
        self,
        sampled: Sampled,
        samples: Sequence[Sample],
        logits: Tensor,
        logits_rows: Sequence[int],
    ) -> PendingSamples:
        """Start to bring the samples to the host, with the log-probabilities that they ask for."""
        if self._processes_logprobs:
            return PendingSamples.start(sampled.drawn, samples, sampled.scores, range(len(samples)))
        return PendingSamples.start(sampled.drawn, samples, logits, logits_rows)

    def score(self, logits: Tensor, token_ids: Tensor, num_top: int) -> PendingSamples:
        """The raw log-probabilities of given tokens, with the bits that drawing them would give."""
        rows = range(len(logits))
        params = SamplingParams(temperature=0, logprobs=num_top)
        samples = [Sample(row, params) for row in rows]
        settings = _table(_settings(samples, rows, logits.shape[1], processes_logprobs=False))
        drawn: Tensor
        drawn, _ = sample(
            logits.contiguous(),
            to_device(settings, torch.float64, logits.device),
            token_ids.int(),
            torch.empty_like(token_ids),
            self.counts.table,
            logits.new_empty(0, 0, dtype=torch.float32),
            _pack([], logits),
        )
        _set_token(drawn, token_ids, logits)
        return PendingSamples.start(drawn, samples, logits, rows)

    def _sample(
        self, logits: Tensor, table: Tensor, token_ids: Tensor, biases: Tensor, bitmasks: Tensor
    ) -> Sampled:
        changed = (self._sampled_token_ids, self.counts.table)
        return Sampled(*sample(logits.contiguous(), table, token_ids, *changed, biases, bitmasks))

    def _draw_precisely(
        self,
        logits: Tensor,
        samples: Sequence[Sample],
        table: Tensor,
        step_token_ids: Tensor,
        bitmasks: Tensor,
    ) -> PreciseDraws:
        own = columns_of(table)
        logits = logits[own.logits_row[:, 0].long()]
        biases = torch.zeros_like(logits, dtype=torch.float64)
        _write_biases(biases, samples)
        if len(bitmasks):
            is_allowed = unpack_bitmasks(bitmasks[own.bitmask_row[:, 0].long()], logits.shape[1])
            biases.masked_fill_(~is_allowed & (own.bitmask_row != _NO_ROW), -torch.inf)
        max_uncounted = max(each.counts.num_uncounted for each in samples)
        counts = current_counts(
            own, max_uncounted, step_token_ids, self._sampled_token_ids, self.counts.table
        )
        return draw_precisely(logits, biases, fit_counts(counts, logits.shape[1]), own)


def _set_token(table: Tensor, token_ids: Tensor, values: Tensor) -> None:
    """Make a table of `Drawn` describe these tokens, each by its own row of values."""
    drawn = Drawn(*table.unbind(1))
    own = values.gather(1, token_ids[:, None])
    drawn.token_id.copy_(token_ids)
    drawn.value.copy_(own[:, 0])
    drawn.rank.copy_((values > own).sum(dim=-1) + 1)


def _replace_scores(sampled: Sampled, indices: Sequence[int], logprobs: Tensor) -> None:
    """Give forced samples their true distributions. The op saw one certain token for each."""
    rows = to_device(indices, torch.int64, logprobs.device)
    table = sampled.drawn[rows]
    drawn = Drawn(*table.unbind(1))
    _set_token(table, drawn.token_id.long(), logprobs)
    drawn.max_value.zero_()
    sampled.drawn[rows] = table
    sampled.scores[rows] = logprobs


def _has_biases(each: Sample) -> bool:
    return bool(each.banned_token_ids or each.params.logit_bias)


def _settings(
    samples: Sequence[Sample], logits_rows: Sequence[int], vocab_size: int, processes_logprobs: bool
) -> Settings[list[float]]:
    """The samples' settings by column, with no biases and no bitmasks."""
    params = [each.params for each in samples]
    return Settings(
        is_wanted=[1] * len(samples),
        logits_row=list(logits_rows),
        wants_logprob=[p.logprobs is not None for p in params],
        is_processed=[processes_logprobs and p.logprobs is not None for p in params],
        temperature=[0 if p.is_greedy else p.temperature for p in params],
        top_k=[p.top_k if 0 < p.top_k < vocab_size else 0 for p in params],
        top_p=[p.top_p for p in params],
        min_p=[p.min_p for p in params],
        uniform=[each.uniform for each in samples],
        bias_row=[_NO_ROW] * len(samples),
        bitmask_row=[_NO_ROW] * len(samples),
        count_slot=[each.counts.slot for each in samples],
        repetition_penalty=[p.repetition_penalty for p in params],
        frequency_penalty=[p.frequency_penalty for p in params],
        presence_penalty=[p.presence_penalty for p in params],
        step_row=[each.row for each in samples],
        num_uncounted=[each.counts.num_uncounted for each in samples],
        saves_counts=[each.counts.is_saved for each in samples],
    )


def _table(settings: Settings[list[float]]) -> NDArray[np.float64]:
    return np.ascontiguousarray(np.array(settings, dtype=np.float64).T)


def _write_biases(biases: Tensor, samples: Sequence[Sample]) -> None:
    """Give each sample's row its `logit_bias`, and -inf for its banned tokens."""
    by_cell: dict[int, float] = {}
    for row, each in enumerate(samples):
        banned = dict.fromkeys(each.banned_token_ids, -torch.inf)
        for token_id, bias in {**(each.params.logit_bias or {}), **banned}.items():
            by_cell[row * biases.shape[1] + int(token_id)] = float(bias)
    if by_cell:
        cells = to_device(list(by_cell), torch.int64, biases.device)
        biases.view(-1)[cells] = to_device(list(by_cell.values()), biases.dtype, biases.device)


def _pack(bitmasks: Sequence[bytes], logits: Tensor) -> Tensor:
    """The bitmasks on the logits' device, cut or padded to their width."""
    num_words = -(-logits.shape[1] // 32)
    if not bitmasks:
        return logits.new_empty(0, num_words, dtype=torch.int32)
    size = num_words * torch.int32.itemsize
    data = bytearray().join(bitmask[:size].ljust(size, b"\0") for bitmask in bitmasks)
    return to_device(np.frombuffer(data, "<i4").reshape(-1, num_words), torch.int32, logits.device)
