"""Launches every kernel, for compute-sanitizer to watch."""

import torch

from compiled_lora.ops.kernels import gpu
from compiled_lora.ops.lora import fused_linear
from tests.ops.cases import linear_case
from tests.ops.settings import launch_each_setting


def launch_all():
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    launch_each_setting(gpu.Gpu.of(torch.device("cuda", 0)), **options)
    case = linear_case(37, 1040, **options)
    # Spans that run past the tile table must be cut short.
    case.spans[-1] = torch.tensor([2, 900])
    fused_linear(*case.arguments)
    torch.cuda.synchronize()


if __name__ == "__main__":
    with gpu.building():
        launch_all()
    launch_all()
