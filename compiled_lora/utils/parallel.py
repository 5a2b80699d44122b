"""Spreads work that releases the GIL, such as reading, copying and hashing, over the cores."""

import contextlib
import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TypeVar

import torch

from .process import count_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_HELPERS = 15
"""More would only wait for memory."""


def parallel_map(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """`map`, on this thread and on as many of the process's helper threads as are free.

    So a caller never waits for another's work. No call is still running when this returns or
    raises. Each runs torch's operations on its own thread alone, and without autograd.
    """
    # The list outlives the work: to free a tensor, a helper would give up the GIL and wait for it.
    numbered = list(enumerate(items))
    remaining = deque(numbered)
    results: dict[int, _Result] = {}

    def work() -> None:
        with _without_openmp(), torch.inference_mode():
            try:
                for index, item in _take_from(remaining):
                    results[index] = function(item)
            finally:
                remaining.clear()  # after a failure, the other threads stop too

    helping: list[futures.Future[None]] = []
    try:
        for _ in range(min(len(remaining) - 1, _num_helpers)):
            helping.append(_helpers.submit(work))
        work()
    finally:
        started = [helper for helper in helping if not helper.cancel()]
        futures.wait(started)
    for helper in started:
        helper.result()
    return [results[index] for index in range(len(results))]


def pieces(length: int, piece_length: int) -> list[slice]:
    """Slices that divide so many elements, of which only the last may be shorter."""
    return [slice(start, start + piece_length) for start in range(0, length, piece_length)]


def _take_from(shared: deque[_Item]) -> Iterator[_Item]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.popleft()


@contextlib.contextmanager
def _without_openmp() -> Iterator[None]:
    """Keep torch from starting a thread for every core under each of ours.

    `torch.set_num_threads` would also change the default of every thread that starts later.
    """
    num_threads = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(num_threads)


def _make_helpers() -> None:
    global _helpers
    _helpers = futures.ThreadPoolExecutor(_num_helpers, "compiled_lora-help")


# A build of torch without OpenMP has one pool for all threads, which needs no limit.
_set_openmp_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda _: None)
_num_helpers = min(max(count_cores() - 2, 1), _MAX_HELPERS)
"""One core is the caller's, and one is left to the thread that steps."""
_helpers: futures.ThreadPoolExecutor
_make_helpers()
os.register_at_fork(after_in_child=_make_helpers)
