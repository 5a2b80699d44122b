"""Checks the type and range of a value that a user gave."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import cast

from ..errors import UserError, quote


@dataclass(frozen=True)
class Checker:
    """Raises `error` for a bad value. Each name that it is given starts with the field's."""

    error: type[UserError]

    def integer(
        self, name: str, value: object, low: float = -math.inf, high: float = math.inf
    ) -> None:
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise self._refusal(name, "an integer", value)
        self.number(name, value, low, high)

    def number(
        self, name: str, value: object, low: float = -math.inf, high: float = math.inf
    ) -> None:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        number = cast(float, value)  # not converted: an integer may be too large for a float
        if not is_number or not -sys.float_info.max <= number <= sys.float_info.max:
            raise self._refusal(name, "a finite number", value)
        if not low <= number <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise self._refusal(name, bounds, value)

    def flag(self, name: str, value: object) -> None:
        if not isinstance(value, bool):
            raise self._refusal(name, "True or False", value)

    def text(self, name: str, value: object) -> None:
        if not isinstance(value, str) or not value:
            raise self._refusal(name, "text that is not empty", value)

    def items(self, name: str, value: object, expected: str) -> list[object]:
        """The items of a list, an array or the like. None has none."""
        if value is None:
            return []
        # An array's own items are not Python's numbers, and it has no truth value.
        plain = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(plain, str | bytes) or not isinstance(plain, Iterable):
            raise self._refusal(name, expected, value)
        return list(plain)

    def _refusal(self, name: str, expected: str, value: object) -> UserError:
        field = name.split()[0].partition("[")[0]
        return self.error(f"{name} must be {expected}, not {quote(value)}", param=field)
