"""The sampler's kernels in Triton's interpreter. `test_kernels` runs this file."""

import functools

import pytest
import torch

from compiled_lora.ops.kernels import sample as kernels
from tests.ops import sample_cases
from tests.ops.interpreted import pretend_gpu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of infinities

SMALL = kernels.SampleConfig(
    score_bins=8,
    num_narrowings=1,
    min_narrowed_bins=4,
    narrow_bins=8,
    narrow_pivots=4,
    draw_bins=8,
    max_bins=16,
)
sample = functools.partial(kernels.sample, config=SMALL)


@pytest.mark.parametrize(
    ("vocab_size", "spread", "dtype"),
    [(1500, 3.0, torch.float32), (1000, 0.01, torch.float16)],
)
def test_every_kind_of_sample(vocab_size, spread, dtype):
    kinds = [*sample_cases.KINDS, {"is_wanted": 0}]
    sample_cases.sample_case(vocab_size, kinds, spread, dtype).check(sample)


@pytest.mark.parametrize("num_narrowings", [0, 12], ids=["by the draw alone", "settled before it"])
def test_top_p_on_flat_logits(num_narrowings):
    kinds = [{"top_p": top_p} for top_p in (1e-9, 0.5, 1 - 1e-12)]
    config = SMALL._replace(num_narrowings=num_narrowings)
    case = sample_cases.sample_case(1500, kinds, 0.3, torch.float16)
    case.check(functools.partial(kernels.sample, config=config))


@pytest.mark.parametrize("check", sample_cases.EDGE_CHECKS)
def test_edges(check):
    check(sample, "cpu")
