"""Lets threads load Triton's launchers side by side.

Triton 3.6 builds a C module for each kernel's signature, all under one name. When Python loads one
a second time, it copies its functions into whichever module has that name. So a thread could be
handed the launcher of another thread's kernel.
"""

import functools
import threading
from types import ModuleType

from triton.runtime import build


@functools.cache
def keep_apart() -> None:
    """From now on, each load gives a module of its own."""
    load = build._load_module_from_path  # noqa: SLF001
    lock = threading.Lock()

    def load_a_copy(name: str, path: str) -> ModuleType:
        copy = ModuleType(name)
        with lock:
            vars(copy).update(vars(load(name, path)))
        return copy

    build._load_module_from_path = load_a_copy  # noqa: SLF001
