"""Gluon's functions that have had two names between Triton 3.6 and 3.9, each under one."""

from collections.abc import Callable

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _either(owner: object, new_name: str, old_name: str) -> Callable[..., object]:
    function: Callable[..., object] = getattr(owner, new_name, None) or getattr(owner, old_name)
    return function


tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
tma_store = _either(tma, "async_store", "async_copy_shared_to_global")
async_load = _either(async_copy, "async_load", "async_copy_global_to_shared")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
