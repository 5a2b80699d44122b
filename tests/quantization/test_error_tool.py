"""`tools.quantization_error` scores the rows that it says it does."""

import torch

from tests.models import random_prompt
from tools.quantization_error import Passage, logprobs


def test_it_gives_the_whole_distribution_before_each_scored_token(llama):
    # The first is longer than a step.
    passages = [Passage(random_prompt(n)["prompt_token_ids"], k) for n, k in ((130, 1), (20, 12))]
    expected = [llama.oracle.logprobs(tokens)[first - 1 : -1] for tokens, first in passages]
    found = logprobs(llama.engine(), passages)
    torch.testing.assert_close(found, torch.cat(expected), atol=2e-3, rtol=0)
