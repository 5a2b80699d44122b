"""Starts NVIDIA's driver while Python is still importing torch."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


def is_in_use() -> bool:
    """Whether this process's torch has started on a GPU. It does not import torch."""
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


@contextlib.contextmanager
def initializing_in_background(device: str) -> Iterator[None]:
    """Create the device's context on a thread. torch then finds it ready, or says what is wrong."""
    kind, _, index = device.partition(":")
    # Once torch is there, the program may have chosen a GPU, and little is left to import.
    if kind == "cpu" or "torch" in sys.modules:
        yield
        return
    handle = ctypes.c_int()

    def create_context() -> ctypes.CDLL:
        driver = ctypes.CDLL("libcuda.so.1")
        if (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(handle), int(index or 0))
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), handle)
        ):
            raise OSError
        return driver

    with ThreadPoolExecutor(1) as thread:
        created = thread.submit(create_context)
        yield
    if not created.exception() and not is_in_use():
        created.result().cuDevicePrimaryCtxRelease_v2(handle)
