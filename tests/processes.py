"""Runs Python in a new process, from the project's root."""

import os
import subprocess
import sys
from pathlib import Path


def spawn(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed. It must succeed."""
    output, errors = process.communicate(timeout=800)
    assert process.returncode == 0, output[-4000:] + errors[-4000:]
    return output


def run_python(*arguments, **environment):
    return finish(spawn(*arguments, **environment))
