"""Applies the rule for vLLM's fields to the dataclasses that requests are made of."""

import dataclasses
import functools
from typing import TypeVar

from ..errors import RequestError
from .vllm_options import accepts_field

_T = TypeVar("_T")


def checking_unknown_fields(cls: type[_T]) -> type[_T]:
    """Make a dataclass pass over vLLM's idle fields and refuse others, and keep its signature."""
    initialize = cls.__init__
    known = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @functools.wraps(initialize)
    def checked(self: _T, *arguments: object, **fields: object) -> None:
        unknown = {name: fields.pop(name) for name in sorted(fields.keys() - known)}
        if refused := [name for name, value in unknown.items() if not accepts_field(name, value)]:
            message = f"sampling fields that are not supported: {', '.join(refused)}"
            raise RequestError(message, refused[0])
        initialize(self, *arguments, **fields)

    cls.__init__ = checked  # type: ignore[assignment]
    return cls
