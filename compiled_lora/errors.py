"""Errors, and the checks that raise them for a bad value."""

import math
from collections.abc import Iterable
from numbers import Integral, Real


class AdapterError(ValueError):
    """An adapter that cannot be served. The message gives every reason."""

    @classmethod
    def refusing(cls, adapter: object, reasons: Iterable[str]) -> "AdapterError":
        return cls(f"cannot serve adapter {adapter}:" + "".join(f"\n  - {r}" for r in reasons))


def check_integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    check_number(name, value, low, high)


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if not low <= float(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be text that is not empty, not {value!r}")
