from array import array

import pytest

from compiled_lora.speculation.ngram import NgramProposer
from compiled_lora.speculation.proposer import DraftRequest


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 4, 5, 9, 2, 7, 7, 7, 1, 2], [3, 4, 5]),  # the longest match, before the latest
        ([2, 3, 3, 3, 2, 4, 5, 6, 2], [4, 5, 6]),
        ([7, 8, 7], [8, 7, 8]),
        ([1, 2, 3], []),
        ([1], []),
        ([1, 5, 6, 256, 0, 9, 1], [5, 6, 256]),  # the bytes of 1 also lie across 256 and 0
    ],
)
def test_lookup(tokens, expected):
    (draft,) = NgramProposer([1, 2]).propose([DraftRequest(array("i", tokens), (), 0, 3)])
    assert draft.token_ids == expected
