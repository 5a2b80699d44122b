"""The one rule for an option of vLLM's that we lack.

A value that asks for nothing is accepted. A hint that has no meaning here is accepted with one line
in the log. What would change the answer, or weaken security, is refused by name.
"""

import enum
import functools
import logging
from collections.abc import Mapping, Sized
from typing import NamedTuple, TypeAlias

logger = logging.getLogger(__name__)


class Verdict(enum.Enum):
    """What becomes of an option's value."""

    ACCEPTED = enum.auto()
    LOGGED = enum.auto()
    REFUSED = enum.auto()


class Option(NamedTuple):
    """One row of the table."""

    idle: tuple[object, ...]
    """vLLM's default, and what we do anyway. The first shows a flag's form: a switch if it is a
    boolean, several values if it is a list, and otherwise one."""
    otherwise: Verdict
    reason: str = ""
    """What we do instead, or what to use."""
    hints: tuple[object, ...] = ()
    """Values that are only logged, where others are refused."""

    def lists(self, value: object) -> bool:
        return _is_among(value, (*self.idle, *self.hints))

    def accepts(self, name: str, value: object) -> bool:
        """Whether the value may be passed over. A hint is logged under `name`."""
        if _is_empty(value) or _is_among(value, self.idle):
            return True
        verdict = Verdict.LOGGED if _is_among(value, self.hints) else self.otherwise
        if verdict is Verdict.LOGGED:
            warn_once(f"{name} has no effect: {self.reason}")
        return verdict is not Verdict.REFUSED

    def refusal(self, name: str) -> str:
        """Why `accepts` has said no. It leaves out the user's value, which may be a secret."""
        allowed = [repr(v) for v in self.idle if not (_is_empty(v) or isinstance(v, bool))]
        exception = f" other than {' or '.join(allowed)}" if allowed else ""
        return f"{name}{exception} is not supported: {self.reason}"


Table: TypeAlias = Mapping[str, Option]


def accepted(**idle: object) -> dict[str, Option]:
    """Rows for options that ask for nothing, whatever their values."""
    return _rows(Verdict.ACCEPTED, "", idle)


def logged(reason: str, /, **idle: object) -> dict[str, Option]:
    """Rows for hints. Each comes with its idle value, or a tuple of them."""
    return _rows(Verdict.LOGGED, reason, idle)


def refused(reason: str, /, **idle: object) -> dict[str, Option]:
    """Rows for what we lack. Each comes with its idle value, or a tuple of them."""
    return _rows(Verdict.REFUSED, reason, idle)


@functools.cache
def warn_once(message: str) -> None:
    """Log this unless the process has already, since every request may bring the same hint."""
    logger.warning("%s", message)


def _rows(verdict: Verdict, reason: str, idle: Mapping[str, object]) -> dict[str, Option]:
    return {
        name: Option(values if isinstance(values, tuple) else (values,), verdict, reason)
        for name, values in idle.items()
    }


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and len(value) == 0)


def _is_among(value: object, values: tuple[object, ...]) -> bool:
    plain = value.value if isinstance(value, enum.Enum) else value
    # An array would compare item by item.
    return isinstance(plain, int | float | str | list | dict) and plain in values
