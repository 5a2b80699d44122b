"""Gives each of a step's sequences its part of the result: tokens, scores or a pooling."""

import math
from collections.abc import Callable

from ..kv_cache.manager import KVCacheManager
from .batch import Batch
from .drafter import Drafter
from .finish import NOT_FINITE, NOTHING_ALLOWED, Finish
from .plan import StepResult
from .sequence import Sequence


class Results:
    """Moves sequences on by what their steps have computed, and has the scheduler end them."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        drafter: Drafter | None,
        finish: Callable[[Sequence, Finish], None],
        fail: Callable[[Sequence, Finish], None],
    ) -> None:
        self._kv_cache = kv_cache
        self._drafter = drafter
        self._finish = finish
        self._fail = fail

    def hand_out(
        self, batch: Batch, result: StepResult, on_token: Callable[[Sequence], object]
    ) -> None:
        """Apply a batch's result. A sequence that has ended since it was planned gets no token."""
        for sequence, logprobs in zip(batch.scored, result.prompt_logprobs, strict=True):
            if all(math.isfinite(each.logprob) for each in logprobs):
                sequence.prompt_logprobs += logprobs
            elif sequence.finish is None:
                self._fail_on_overflow(sequence)
        if batch.pooled:
            self._take_pooled(batch, result)
        first_sample = 0
        for sequence, num_drafts in batch.sampled.items():
            if sequence.finish is None:
                num_accepted = self._take_samples(sequence, result, first_sample, on_token)
                if sequence.draft_token_ids and self._drafter:
                    self._drafter.settle(sequence, num_accepted)
            first_sample += num_drafts + 1

    def _take_pooled(self, batch: Batch, result: StepResult) -> None:
        for (sequence, pooling), values in zip(batch.pooled.items(), result.pooled, strict=True):
            if sequence.finish is None and not sequence.add_pooled(pooling, values):
                self._fail_on_overflow(sequence)

    def _take_samples(
        self,
        sequence: Sequence,
        result: StepResult,
        first_sample: int,
        on_token: Callable[[Sequence], object],
    ) -> int:
        """Take a sequence's samples while they bear out its drafts. Returns how many did.

        A draft is thus accepted with the probability that the model gives it, and is otherwise
        replaced by a draw from the rest: rejection sampling, for a proposer that is certain.
        """
        drafts = sequence.draft_token_ids
        num_accepted = 0
        while True:
            index = first_sample + num_accepted
            token_id = result.token_ids[index]
            if index in result.void_samples:
                self._take_void_sample(sequence, result.void_samples[index])
                return num_accepted
            if error := sequence.check_token(token_id):
                self._fail(sequence, error)
                return num_accepted
            if sequence.params.logprobs is not None:
                sequence.newest_logprobs = result.logprobs[index]
            if finish := sequence.append_token(token_id):
                self._finish(sequence, finish)
            on_token(sequence)
            if num_accepted == len(drafts) or token_id != drafts[num_accepted]:
                return num_accepted
            num_accepted += 1
            if sequence.finish:
                return num_accepted
            sequence.accept_draft()

    def _take_void_sample(self, sequence: Sequence, best_score: float) -> None:
        if best_score == -math.inf and sequence.has_masks:
            self._fail(sequence, NOTHING_ALLOWED)
        else:
            self._fail_on_overflow(sequence)

    def _fail_on_overflow(self, sequence: Sequence) -> None:
        # Whether a value overflows may depend on rounding, so another batch deserves its own try.
        self._kv_cache.unpublish(sequence.page_table)
        self._fail(sequence, NOT_FINITE)
