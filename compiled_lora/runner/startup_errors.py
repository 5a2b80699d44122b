"""Says what to do about the failures of start-up that are the machine's, and not faults of ours."""

import contextlib
from collections.abc import Iterator

from ..errors import ConfigError

_MEMORY = (
    "there is too little memory: choose a smaller model or a 16-bit dtype, lower "
    "max_num_batched_tokens, free the device, or raise tensor_parallel_size"
)
# By their text, since torch and Triton raise plain RuntimeErrors, and Inductor wraps them.
_ADVICE = {
    "out of memory": _MEMORY,
    "can't allocate memory": _MEMORY,
    "Failed to find C compiler": "Triton needs a C compiler: install gcc, or bring a warm cache",
    "Python.h: No such file": "compiling needs Python's headers: install python3-dev",
}


@contextlib.contextmanager
def explaining_startup_errors() -> Iterator[None]:
    """Turn a known failure in the block into a ConfigError that gives the way out."""
    try:
        yield
    except RuntimeError as error:
        for symptom, advice in _ADVICE.items():
            if symptom in str(error):
                raise ConfigError(advice) from error
        raise
