"""Notices that an answer has fallen into a loop."""

import numpy as np

from ..api.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    """Follows one answer, at a cost for each token that does not grow with `min_count`."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._recent = np.full(params.max_pattern_size, -1)
        """The last tokens, newest first."""
        self._runs = np.zeros_like(self._recent)
        """For each size of pattern, how many tokens in a row equal the one that far before."""
        sizes = np.arange(1, params.max_pattern_size + 1)
        needed = sizes * (params.min_count - 1)
        self._needed = np.where(sizes >= params.min_pattern_size, needed, np.inf)

    def add(self, token_id: int) -> bool:
        """Take a token in. Returns whether it completes the last repetition."""
        self._runs = (self._runs + 1) * (self._recent == token_id)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token_id
        return bool((self._runs >= self._needed).any())
