"""The errors that callers may catch.

A `UserError` says that the caller can put things right, so the command line prints it without a
traceback and the server answers it with a 400. An OSError or a `RankError` is the machine's.
Any other exception is a fault of ours, and is shown or logged with its traceback.
"""

from collections.abc import Iterable
from typing import Self


class UserError(ValueError):
    """A mistake in what the caller gave us. `param` names the setting or field, if it is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(UserError):
    """A setting that is invalid, or that cannot be met with these files on this machine."""


class RequestError(UserError):
    """A request or call that is invalid. The engine carries on."""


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
