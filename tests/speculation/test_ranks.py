import pytest

from compiled_lora import SamplingParams
from tests.distributed.conftest import ranks_on_threads  # noqa: F401
from tests.models import generate

pytestmark = pytest.mark.usefixtures("ranks_on_threads")
LENGTHS = [5, 130, 1, 64, 33]


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_two_ranks_sample_the_same_answers_as_one_without_drafts(setup, method):
    loras, params = [None, *setup.loras], SamplingParams(temperature=0.05, max_tokens=20, seed=1)
    with setup.start(method, {"draft_tensor_parallel_size": 1}, tensor_parallel_size=2) as llm:
        split, whole = (generate(each, loras, LENGTHS, params) for each in (llm, setup.plain))
        assert llm.speculation_stats[None].num_drafts
    assert [o.outputs[0].token_ids for o in split] == [o.outputs[0].token_ids for o in whole]
