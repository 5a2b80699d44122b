"""Shortens start-up: no import that we never use, and no wait for the driver."""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

from . import collector

# transformers imports these if they are installed, for assisted generation and for vision losses.
_UNUSED = {"sklearn.metrics": "roc_curve", "scipy.optimize": "linear_sum_assignment"}


class StandIn(ModuleType):
    """Has a few of a module's attributes. Asking for any other imports the module."""

    def __init__(self, name: str, **attributes: object) -> None:
        super().__init__(name)
        vars(self).update(attributes)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._withdraw()
        return getattr(importlib.import_module(self.__name__), attribute)

    @contextlib.contextmanager
    def answering_imports(self) -> Iterator[None]:
        """Unless the module is there already."""
        sys.modules.setdefault(self.__name__, self)
        try:
            yield
        finally:
            self._withdraw()

    def _withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def importing_the_engine() -> Iterator[None]:
    with collector.paused_for_start_up(), contextlib.ExitStack() as stack:
        for module, function in _UNUSED.items():
            stand_in = StandIn(module, **{function: _on_first_call(module, function)})
            stack.enter_context(stand_in.answering_imports())
        yield


@contextlib.contextmanager
def gpu_waking(device: str) -> Iterator[None]:
    """Start NVIDIA's driver on a thread. torch then finds it ready, or reports what is wrong."""
    kind, _, number = device.partition(":")
    # Once torch is there, the program may have chosen a GPU, and little is left to import.
    if kind == "cpu" or "torch" in sys.modules:
        yield
        return
    handle = ctypes.c_int()

    def wake() -> ctypes.CDLL:
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(handle), int(number or 0))
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle)
        ):
            raise OSError
        return driver

    with ThreadPoolExecutor(1) as thread:
        woken = thread.submit(wake)
        yield
    if not woken.exception() and not sys.modules["torch"].cuda.is_initialized():
        woken.result().cuDevicePrimaryCtxRelease_v2(handle)


def _on_first_call(module: str, function: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return getattr(importlib.import_module(module), function)(*arguments, **options)

    return call
