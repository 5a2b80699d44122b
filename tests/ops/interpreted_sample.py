"""The sampler's kernels in Triton's interpreter. `test_kernels` runs this file."""

import functools

import pytest
import torch

from compiled_lora.ops.kernels import sample as kernels
from tests.ops import sample_cases
from tests.ops.interpreted import pretend_gpu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of infinities

SMALL = kernels.SampleConfig(score_bins=8, draw_bins=8, pivots=3, max_bins=16)
sample = functools.partial(kernels.sample, config=SMALL)


@pytest.mark.parametrize(
    ("vocab_size", "spread", "dtype"),
    [(1500, 3.0, torch.float32), (1100, 0.01, torch.float16)],
)
def test_every_kind_of_sample(vocab_size, spread, dtype):
    kinds = [*sample_cases.KINDS, {"is_wanted": 0}]
    sample_cases.sample_case(vocab_size, kinds, spread, dtype).check(sample)


@pytest.mark.parametrize("check", sample_cases.EDGE_CHECKS)
def test_edges(check):
    check(sample, "cpu")
