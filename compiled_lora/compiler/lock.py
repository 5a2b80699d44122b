"""A lock between processes, which dies with its holder and is never waited for without end."""

import contextlib
import enum
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class LockState(enum.Enum):
    """What came of asking for a lock. The values are for messages."""

    HELD = "we hold its lock"
    BUSY = "another process still holds its lock"
    UNSUPPORTED = "its file system has no locks"


@contextlib.contextmanager
def locking(path: Path, timeout_seconds: float) -> Iterator[LockState]:
    """Hold the lock in the block, if it can be had in time. An OSError is from opening its file."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline = time.monotonic() + timeout_seconds
        state = _flock(descriptor, fcntl.LOCK_EX)
        if state is LockState.BUSY and timeout_seconds:
            logger.info("waiting for another process that is compiling the same model")
        while state is LockState.BUSY and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            state = _flock(descriptor, fcntl.LOCK_EX)
        yield state
    finally:
        _flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a child that was forked
        os.close(descriptor)


def _flock(descriptor: int, operation: int) -> LockState:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return LockState.BUSY
    except OSError:  # Lustre says ENOSYS, NFS ENOLCK, and others EOPNOTSUPP
        return LockState.UNSUPPORTED
    return LockState.HELD
