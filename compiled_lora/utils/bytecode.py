"""Compiles the libraries' source on idle cores, ahead of their imports, if it has no .pyc files.

uv installs none by default, and many images leave them out. Python then spends more time compiling
torch and transformers, one file after another, than running them.
"""

import atexit
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .process import count_cores

_PACKAGES = (
    "torch",
    "triton",
    "huggingface_hub",
    "httpx",
    "jinja2",
    "transformers",
    "sympy",
    "mpmath",
    "accelerate",
    "torchvision",
    "compiled_lora",
    "networkx",
)
"""In the order in which a start imports them. transformers imports some if it finds them."""
_NEVER_IMPORTED = r"/(tests|testing/_internal|transformers/models/(?!auto/)\w+)/"
_MIN_CORES = 8
"""With fewer, the imports would get there first."""
_MAX_CORES = 16


@contextlib.contextmanager
def compiling_in_background() -> Iterator[None]:
    """Import in this block. If Python may not keep the bytecode, it goes to a temporary folder."""
    num_cores = min(count_cores(), _MAX_CORES)
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    sources = [Path(spec.origin) for spec in specs if spec.origin]
    if _PACKAGES[0] in sys.modules or num_cores < _MIN_CORES or _has_bytecode(sources[0]):
        yield
        return
    may_keep = not sys.dont_write_bytecode and (
        sys.pycache_prefix or os.access(sources[0].parent, os.W_OK)
    )
    with (
        contextlib.nullcontext() if may_keep else _bytecode_in_temporary_folder(),
        _compiling([source.parent for source in sources], num_cores - 1),
    ):
        yield


def _has_bytecode(source: Path) -> bool:
    return os.access(importlib.util.cache_from_source(str(source)), os.R_OK)


@contextlib.contextmanager
def _bytecode_in_temporary_folder() -> Iterator[None]:
    """For this process, and for those that it starts in the block."""
    folder = tempfile.mkdtemp(prefix="compiled_lora-bytecode-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    before = os.environ.get("PYTHONPYCACHEPREFIX"), sys.pycache_prefix
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = folder
    try:
        yield
    finally:
        variable, sys.pycache_prefix = before
        os.environ.pop("PYTHONPYCACHEPREFIX", None)
        if variable is not None:
            os.environ["PYTHONPYCACHEPREFIX"] = variable


@contextlib.contextmanager
def _compiling(folders: Sequence[Path], num_cores: int) -> Iterator[None]:
    """Each file appears whole, and an import compiles for itself one that is not there yet."""
    options = ("-qq", "-j", str(num_cores), "-o", str(sys.flags.optimize), "-x", _NEVER_IMPORTED)
    command = [sys.executable, "-P", "-W", "ignore", "-m", "compileall", *options]
    with subprocess.Popen(
        [*command, *map(str, folders)], stdin=subprocess.DEVNULL, process_group=0
    ) as process:
        os.setpriority(os.PRIO_PROCESS, process.pid, 19)
        try:
            yield
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
