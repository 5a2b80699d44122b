"""Ends a child process at once."""

import atexit
import os
from typing import NoReturn


def exit_without_joining_threads() -> NoReturn:
    """End this process from any thread, though others wait for what will never come.

    Exit handlers run first, to remove temporary files and stop children. Python has only a
    private name for that.
    """
    atexit._run_exitfuncs()  # noqa: SLF001
    os._exit(0)
