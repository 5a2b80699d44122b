"""Has another process build a kernel for a GPU that is not here, and says what this one did."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from compiled_lora.ops.kernels import gpu, norm
from compiled_lora.ops.layout import NormWeight
from compiled_lora.utils.fork_server import ForkServer
from tests.ops.cross_compile import pretend


def report(src, cache_hit, **_):
    print(src.name, "was cached" if cache_hit else "was built")


def main():
    pretend("sm_90")
    triton.knobs.compilation.listener = report
    with (
        contextlib.closing(ForkServer(tuple)) as forks,
        forks.worker() as worker,
        gpu.building(lambda build: ThreadPoolExecutor(1).submit(worker.call, build)),
    ):
        norm.add_rms_norm(
            [torch.ones(1, 16)], NormWeight.from_list([torch.ones(16)]), 1e-6, 0.0, False
        )


if __name__ == "__main__":
    main()
