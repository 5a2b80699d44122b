"""Avoids full garbage collections, each of which visits torch's million objects."""

import contextlib
import gc
from collections.abc import Iterator

_MIN_FROZEN_BY_A_PROGRAM = 1000
"""Python 3.12 starts with a few hundred objects frozen. `gc.freeze` takes thousands at least."""


@contextlib.contextmanager
def gc_paused() -> Iterator[bool]:
    """Keep the garbage collector from running in the block. Yields whether it was on.

    A step makes thousands of objects and frees as many. Collections in the middle of steps would
    count them as growth, until a full one left the GPU idle for half a second.
    """
    was_on = gc.isenabled()
    if was_on:  # if not, another thread may be about to turn it back on
        gc.disable()
    try:
        yield was_on
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def gc_paused_for_startup() -> Iterator[None]:
    """Like `gc_paused`, and the objects made meanwhile become old without being visited."""
    with gc_paused() as was_on:
        yield
        # A freeze of the program's own must hold.
        if was_on and gc.get_freeze_count() < _MIN_FROZEN_BY_A_PROGRAM:
            gc.freeze()
            gc.unfreeze()
