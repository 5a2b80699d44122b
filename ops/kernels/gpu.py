"""What a GPU can do, and the one way that kernels are launched on it."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime import driver


@dataclass(frozen=True)
class Gpu:
    index: int
    architecture: str
    processors: int
    shared_memory: int
    """Bytes that one program may use."""
    dependent_launch: bool
    """Whether a kernel may start before the one ahead of it in the stream has ended."""


@functools.cache
def describe(device: torch.device) -> Gpu:
    with torch.cuda.device(device.index):
        target = driver.active.get_current_target()
    limits = driver.active.utils.get_device_properties(device.index)
    nvidia = target.backend == "cuda"
    return Gpu(
        index=device.index,
        architecture=f"sm_{target.arch}" if nvidia else target.arch,
        processors=limits["multiprocessor_count"],
        shared_memory=limits["max_shared_mem"],
        dependent_launch=nvidia and target.arch >= 90,
    )


_building = ContextVar("building", default=False)


@contextmanager
def building() -> Iterator[None]:
    """Build, in parallel, each kernel that the block would launch, and launch none of them."""
    token = _building.set(True)
    try:
        workers = len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(workers) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _building.reset(token)


def launch(kernel: Any, grid: tuple[int, ...], gpu: Gpu, *args: Any, **options: Any) -> None:
    """Launch `kernel`, which takes the constant DEPENDENT and must honour it.

    A dependent kernel calls `gdc_wait` before it reads an activation and before it writes
    anything, since the kernel ahead of it may still be using that memory.
    """
    if gpu.dependent_launch:
        options["launch_pdl"] = True
    if not all(grid):
        return
    with torch.cuda.device(gpu.index):
        kernel.run(
            *args, grid=grid, warmup=_building.get(), DEPENDENT=gpu.dependent_launch, **options
        )
