"""What this process may run on, and how a child process ends at once."""

import atexit
import os
import sys
from typing import NoReturn


def count_cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def exit_without_joining_threads() -> NoReturn:
    """End this process from any thread, though others wait for what will never come.

    Exit handlers run first, to remove temporary files and stop children. Python has only a
    private name for that.
    """
    atexit._run_exitfuncs()  # noqa: SLF001
    os._exit(0)
