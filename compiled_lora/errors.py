"""Errors, and the checks that raise them for a bad value."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator
from numbers import Integral, Real


class AdapterError(ValueError):
    """An adapter that cannot be served. The message gives every reason."""

    @classmethod
    def refusing(cls, adapter: object, reasons: Iterable[str]) -> "AdapterError":
        return cls(f"cannot serve adapter {adapter}:" + "".join(f"\n  - {r}" for r in reasons))


class RankError(RuntimeError):
    """A rank of tensor parallelism has died or hung. The engine takes no more work."""


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{error.name} is missing: run `pip install '.[{extra}]'` in a clone"
        ) from None


def too_large(size: int, room: int) -> str:
    return (
        f"it takes {size:,} elements and the device pool has room for {room:,}: "
        "raise max_loras or max_lora_rank, whose product sizes the pool"
    )


def check_integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    check_number(name, value, low, high)


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    # Compared, not converted: an integer may be too large for a float.
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not -sys.float_info.max <= value <= sys.float_info.max:  # type: ignore[operator]
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if not low <= value <= high:  # type: ignore[operator]
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be text that is not empty, not {value!r}")
