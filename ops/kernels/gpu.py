"""What a GPU can do, and the one way that kernels are launched on it."""

import functools
import importlib
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import cloudpickle
import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, _async_compile, cache, driver

from ...utils.gc_control import gc_paused
from ...utils.process import count_cores
from .. import dependent_launch
from ..invariance import is_batch_invariant
from . import launchers


@dataclass(frozen=True)
class Gpu:
    """The facts about a device that decide which kernel settings it gets."""

    index: int
    architecture: str
    """Such as sm_90 or gfx942: the name of its folder of tuning tables."""
    processors: int
    """Streaming multiprocessors, or compute units."""
    shared_memory: int
    """Bytes that one program may use."""
    dependent_launch: bool
    """Whether a kernel may start before the one ahead of it in the stream has ended."""

    @property
    def is_hopper(self) -> bool:
        return self.architecture == "sm_90"

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "Gpu":
        """Ask Triton's driver about a device, once."""
        with torch.cuda.device(device.index):
            target = driver.active.get_current_target()
        limits = driver.active.utils.get_device_properties(device.index)
        nvidia = target.backend == "cuda"
        return Gpu(
            index=device.index,
            architecture=f"sm_{target.arch}" if nvidia else target.arch,
            processors=limits["multiprocessor_count"],
            shared_memory=limits["max_shared_mem"],
            dependent_launch=nvidia and target.arch >= 90 and dependent_launch.is_allowed(),
        )


def next_power_of_2(number: int) -> int:
    """For launches outside CUDA graphs: on the host, a call of Triton's own takes microseconds."""
    return 1 << (number - 1).bit_length()


@functools.cache
def prepare_in_background() -> None:
    """Get Triton ready for its first kernel: it hashes its own compiler, which takes a second."""
    threading.Thread(target=cache.triton_key, daemon=True).start()


_built: ContextVar[list[CompiledKernel] | None] = ContextVar("built", default=None)


Submit: TypeAlias = Callable[[Callable[[], None]], Future[None]]
"""Has another process call a function that pickles. It must share our Triton cache."""


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores())


class _BuildPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one of Triton's builds, which is a closure. Kernels go by their names."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, JITFunction):
            return _kernel_named, (value.fn.__module__, value.fn.__name__)
        return super().reducer_override(value)


def _kernel_named(module: str, name: str) -> JITFunction:
    kernel = getattr(importlib.import_module(module), name)
    kernel.compile = triton.compile  # as its first launch would set it, which needs a GPU
    return kernel


def _run_build(pickled: bytes) -> None:
    pickle.loads(pickled)()


class _Builder(NamedTuple):
    """The executor that Triton is given. What was built elsewhere, it finds in its cache."""

    threads: ThreadPoolExecutor
    elsewhere: Submit | None

    def submit(self, build: Callable[[], CompiledKernel]) -> Future[CompiledKernel]:
        if self.elsewhere is None:
            return self.threads.submit(build)
        _BuildPickler(pickled := io.BytesIO()).dump(build)
        built = self.elsewhere(functools.partial(_run_build, pickled.getvalue()))

        def fetch() -> CompiledKernel:
            built.result()
            return build()

        return self.threads.submit(fetch)


@contextmanager
def building(elsewhere: Submit | None = None) -> Iterator[list[CompiledKernel]]:
    """Build, in parallel, each kernel that the `with` body would launch, and launch none.

    Once the body has ended, the list that this yields holds the kernels. Much of a build holds the
    GIL, so it is quicker `elsewhere` than on threads.
    """
    kernels: list[CompiledKernel] = []
    token = _built.set(kernels)
    try:
        # Before Python 3.11.8, a collection can break an `ast.parse` that runs beside another.
        with (
            gc_paused(),
            _threads() as threads,
            triton.AsyncCompileMode(_Builder(threads, elsewhere)),
        ):
            yield kernels
    finally:
        _built.reset(token)
        _async_compile.active_mode.set(None)  # Triton leaves it set if a build is interrupted
    kernels[:] = {k.result() if isinstance(k, triton.FutureKernel) else k for k in kernels}


def is_building() -> bool:
    """Whether kernels are only built, so that their outputs hold anything."""
    return _built.get() is not None


def load(kernels: Sequence[CompiledKernel], device: torch.device) -> None:
    """Build the kernels' launchers and put them on the card, as their first launches would."""

    def load_one(kernel: CompiledKernel) -> object:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # gives this thread the device's context
            return kernel.run

    launchers.keep_apart()
    with _threads() as threads:
        list(threads.map(load_one, kernels))


def launch(
    kernel: JITFunction, grid: tuple[int, ...], gpu: Gpu, *args: object, **options: object
) -> None:
    """Launch `kernel`, or inside `building` only build it.

    It takes the constant DEPENDENT, for programmatic dependent launch, and must honour it: a
    dependent kernel calls `gdc_wait` before it reads an activation and before it writes anything,
    since the kernel ahead of it may still be using that memory. Some program must wait before the
    kernel ends, since its dependents take its end for that of all before it.
    """
    if gpu.dependent_launch:
        options["launch_pdl"] = True
    options["enable_fp_fusion"] = not is_batch_invariant()  # Triton's default is changing
    if not all(grid):
        return
    options["DEPENDENT"] = gpu.dependent_launch
    built = _built.get()
    with torch.cuda.device(gpu.index):
        compiled = kernel.run(*args, grid=grid, warmup=built is not None, **options)
    if built is not None:
        built.append(compiled)
