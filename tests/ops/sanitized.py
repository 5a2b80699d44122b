"""Launches every kernel on ragged problems, for compute-sanitizer to watch."""

import torch

from compiled_lora.ops.kernels import gpu, lora, tuning
from compiled_lora.ops.lora import fused_linear
from tests.ops.cases import attention_case, linear_case


def launch_all():
    rows = tuning.table(gpu.describe(torch.device("cuda", 0)), torch.bfloat16)
    case = linear_case(37, 1040, dtype=torch.bfloat16, device="cuda", ordered=False)
    # Spans that run past the tile table must be cut short.
    case.spans[-1] = torch.tensor([2, 900])
    for row in {*rows, *tuning.UNTUNED}:
        lora._choose = lambda *_, row=row: row
        fused_linear(*case.arguments)
        fused_linear(case.x, case.weights, case.biases, [])
    for requests in ([(700, 1)], [(i, 1) for i in range(70)], [(0, 131), (64, 1), (100, 33)]):
        arguments = attention_case(
            requests, 8, 2, 128, dtype=torch.bfloat16, device="cuda"
        ).arguments
        torch.ops.compiled_lora.paged_attention(*arguments)
    torch.cuda.synchronize()


if __name__ == "__main__":
    with gpu.building():
        launch_all()
    launch_all()
