"""The switch for programmatic dependent launch. docs/debugging.md says what that relies on."""

import functools
import os
from typing import Final

from ..errors import ConfigError, quote

VARIABLE: Final = "COMPILED_LORA_DEPENDENT_LAUNCH"


@functools.cache
def is_allowed() -> bool:
    """Whether kernels may overlap where a card can. Read once, so they match the cache's key."""
    value = os.environ.get(VARIABLE) or "1"
    if value not in ("0", "1"):
        raise ConfigError(f"{VARIABLE} must be 0 or 1, not {quote(value)}")
    return value == "1"
