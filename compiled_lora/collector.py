"""Avoids full garbage collections, each of which visits torch's million objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[bool]:
    """Yields whether the collector was on.

    A step makes thousands of objects and frees as many. Collections in the middle of steps would
    count them as growth, until a full one left the GPU idle for half a second.
    """
    if was_on := gc.isenabled():  # if not, another thread may be about to turn it back on
        gc.disable()
    try:
        yield was_on
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def paused_for_start_up() -> Iterator[None]:
    """The objects made meanwhile will stay, so they become old without a visit."""
    with paused() as was_on:
        yield
        if was_on and not gc.get_freeze_count():  # a freeze of the program's own must hold
            gc.freeze()
            gc.unfreeze()
