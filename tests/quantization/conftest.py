"""The quantised checkpoints, as fixtures.

On a machine without the formats' libraries, COMPILED_LORA_TEST_CHECKPOINTS names a folder that
`python -m tests.quantization.checkpoints` has written elsewhere.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from tests.quantization.published import Published


@pytest.fixture(scope="session")
def checkpoints_folder(tmp_path_factory):
    if given := os.environ.get("COMPILED_LORA_TEST_CHECKPOINTS"):
        return Path(given)
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "quantized"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            command = [sys.executable, "-m", "tests.quantization.checkpoints", partial]
            root = Path(__file__).parents[2]
            result = subprocess.run(command, cwd=root, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[-3000:]
            partial.rename(folder)
    return folder


@pytest.fixture(scope="session")
def published(checkpoints_folder, tmp_path_factory):
    """published(name): one of `checkpoints.WRITERS`, with its oracle and adapters."""
    return functools.cache(
        lambda name: Published(checkpoints_folder / name, tmp_path_factory.mktemp(name))
    )
