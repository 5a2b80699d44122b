"""The errors that callers may catch.

A `UserError` says that the caller can put things right, so the command line prints it without a
traceback and the server answers it with a 400. An OSError or a `RankError` is the machine's.
Any other exception is a fault of ours, and is shown or logged with its traceback.
"""

import reprlib
from collections.abc import Iterable
from typing import Self

_MAX_QUOTED = 80
_MAX_CAUSE = 400


class UserError(ValueError):
    """A mistake in what the caller gave us. `param` names the setting or field, if it is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(UserError):
    """A setting that is invalid, or that cannot be met with these files on this machine."""


class RequestError(UserError):
    """A request or call that is invalid. The engine carries on."""


class AsleepError(RequestError):
    """The engine is asleep. The same call may succeed later."""


class UnsupportedModelError(UserError):
    """A model that we would get wrong. The message names the feature."""


class AdapterError(UserError):
    """An adapter that cannot be served. The message gives every reason."""

    @classmethod
    def refusing(cls, adapter: str, reasons: Iterable[str]) -> Self:
        listed = "".join(f"\n  - {reason}" for reason in reasons)
        return cls(f"cannot serve adapter {adapter}:{listed}")


class RankError(RuntimeError):
    """A rank of tensor parallelism has died or hung. The engine takes no more work."""


class _BriefRepr(reprlib.Repr):
    """A repr of bounded length, which has something to say of any integer."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _MAX_QUOTED
        self.maxlevel = 2

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 128 else f"an integer of {x.bit_length():,} bits"


def quote(value: object) -> str:
    """A user's value as a message shows it: briefly, and with control characters escaped."""
    return shorten(_BriefRepr().repr(value))


def shorten(cause: str) -> str:
    """Another's message, cut short, since it may hold all of a user's input."""
    return cause if len(cause) <= _MAX_CAUSE else f"{cause[:_MAX_CAUSE]}..."
