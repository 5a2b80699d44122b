"""Launches every kernel for one kind of weight, for compute-sanitizer to watch."""

import faulthandler
import sys

import torch

from compiled_lora.ops.kernels import gpu, sample
from compiled_lora.ops.lora import fused_linear
from tests.ops.cases import linear_case
from tests.ops.quantized_settings import launch_each_quantized_setting
from tests.ops.sample_cases import sample_case
from tests.ops.settings import launch_each_setting


def launch_all(kind):
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    card = gpu.Gpu.of(torch.device("cuda", 0))
    if kind == "dense":
        launch_each_setting(card, **options)
        sample.sample(*sample_case(5008, **options).arguments())
        case = linear_case(37, 1040, **options)
        # Spans that run past the tile table must be cut short.
        case.spans[-1] = torch.tensor([2, 900])
        fused_linear(*case.arguments)
    else:
        launch_each_quantized_setting(card, kinds=[kind], **options)
    torch.cuda.synchronize()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(240, exit=True)  # so that a stall says where it is
    with gpu.building():
        launch_all(sys.argv[1])
    launch_all(sys.argv[1])
