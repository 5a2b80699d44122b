"""A prompt that is classified or embedded, as the scheduler sees it."""

from collections.abc import Sequence as Items
from typing import Final

import numpy as np

from ..adapters.adapter import Mix, Placement
from ..api.pooling_params import PoolingParams
from ..api.sampling_params import SamplingParams
from ..images.processed import PromptImages
from .finish import POOLED, Finish
from .plan import Pooled, Pooling
from .sequence import Sequence

_ONE_TOKEN: Final = SamplingParams(temperature=0, max_tokens=1, detokenize=False)


class PoolingSequence(Sequence):
    """A sequence that is wanted for the sum of some of its hidden states: the last, or all.

    It runs as an answer of one token, which is dropped. So it is chunked, preempted and tried like
    any other, and its last row is among those that every step computes in full.
    """

    def __init__(
        self,
        prompt_token_ids: Items[int],
        pooling: PoolingParams,
        mix: Mix,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        images: PromptImages | None = None,
    ) -> None:
        length = len(prompt_token_ids)
        super().__init__(
            prompt_token_ids,
            _ONE_TOKEN,
            mix,
            max_model_len=length + 1,  # the dropped token is never run
            priority=priority,
            cache_salt=cache_salt,
            images=images,
        )
        self.is_pooled = True
        self.pooling = pooling
        self.classifier = next((each for each in mix.adapters if each.task == "classify"), None)
        """The adapter whose head gives its logits."""
        self._total: Pooled | None = None
        """The sum so far, or the head's logits. It outlasts a preemption."""
        self._summed_until = 0 if pooling.pooling == "mean" else length - 1
        self._requested_until = self._summed_until
        """Like that, a position, but counting the steps in flight."""

    @property
    def result(self) -> Pooled | None:
        """The head's logits or the pooled hidden state, if it has run to its end."""
        if self._total is None or self.finish != POOLED:
            return None
        return self._total / (self.num_prompt_tokens if self.pooling.pooling == "mean" else 1)

    @property
    def max_cached_tokens(self) -> int:
        """The prefix cache keeps no hidden states, so those that are still wanted must run."""
        return min(self._requested_until, self.num_prompt_tokens - 1)

    def request_pooling(
        self, row_of_position_zero: int, sample_index: int, classifier: Placement | None
    ) -> Pooling | None:
        """Ask for the computed positions that are wanted, and that no plan has asked for yet."""
        start = self._requested_until
        end = self.num_computed_tokens
        if start >= end:
            return None
        self._requested_until = end
        rows = range(row_of_position_zero + start, row_of_position_zero + end)
        if self.pooling.pooling == "mean":
            return Pooling(rows)
        return Pooling(rows, sample_index, classifier)

    def add_pooled(self, pooling: Pooling, values: Pooled) -> bool:
        """Take in the result of a request. Returns False if it has overflowed."""
        self._summed_until += len(pooling.rows)
        # A copy, since `values` is a view of the whole step's page-locked buffer.
        self._total = values.copy() if self._total is None else self._total + values
        return bool(np.isfinite(values).all())

    def append_token(self, token_id: int) -> Finish:
        super().append_token(token_id)
        return POOLED

    def rewind(self) -> None:
        super().rewind()
        self._requested_until = self._summed_until
