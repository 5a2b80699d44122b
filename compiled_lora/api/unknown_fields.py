"""Applies the rule for vLLM's fields to the dataclasses that requests are made of."""

import dataclasses
import functools
from typing import TypeVar

from ..errors import RequestError
from .vllm_options import accepts_field, field_refusal

_T = TypeVar("_T")


def checking_unknown_fields(cls: type[_T]) -> type[_T]:
    """Make a dataclass pass over vLLM's idle fields and refuse others, and keep its signature."""
    initialize = cls.__init__
    known = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @functools.wraps(initialize)
    def checked(self: _T, *arguments: object, **fields: object) -> None:
        for name in sorted(fields.keys() - known):
            if not accepts_field(name, fields.pop(name)):
                raise RequestError(field_refusal(name), name)
        initialize(self, *arguments, **fields)

    cls.__init__ = checked  # type: ignore[assignment]
    return cls
