"""Avoids full garbage collections, each of which visits torch's million objects."""

import contextlib
import gc
from collections.abc import Iterator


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
        if was_on and not gc.get_freeze_count():  # a freeze of the program's own must hold
            gc.freeze()
            gc.unfreeze()
