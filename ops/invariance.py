"""Batch invariance: a row's result has the same bits, whatever other rows its step has.

Floating-point sums depend on their order, and the fastest order depends on the number of rows.
Inside `batch_invariant()`, the ops on a GPU keep to one order:

    linears     take only settings that add along K from start to end (`kernels.in_order`)
    attention   reads a context in strands that follow from positions alone (`kernels.strands`)
    any kernel  is built without contracting a * b + c, which two builds could do in two ways
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_on: ContextVar[bool] = ContextVar("batch_invariant", default=False)


@contextmanager
def batch_invariant(is_on: bool = True) -> Iterator[None]:
    """Have the ops that this thread runs or captures in the block be invariant, or not."""
    token = _is_on.set(is_on)
    try:
        yield
    finally:
        _is_on.reset(token)


def is_batch_invariant() -> bool:
    return _is_on.get()
