"""What an answer's text is held to: a JSON schema, a regex, a list of choices or a grammar."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from ..errors import RequestError, quote
from ..utils.checks import Checker
from .unknown_fields import checking_unknown_fields

JsonSchema: TypeAlias = Mapping[str, object]

_check = Checker(RequestError)


@checking_unknown_fields
@dataclass(frozen=True)
class StructuredOutputsParams:
    """One constraint. Exactly one field is given."""

    json: JsonSchema | str | None = None
    """A schema, or its JSON."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In GBNF or Lark."""
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if self.json_object is not None:
            _check.flag("json_object", self.json_object)
        names = [field.name for field in dataclasses.fields(self)]
        values = (getattr(self, name) for name in names)
        if sum(value is not None and value is not False for value in values) != 1:
            message = f"structured_outputs takes exactly one of {', '.join(names)}"
            raise RequestError(message, "structured_outputs")
        if not isinstance(self.json, Mapping | str | None):
            raise RequestError(f"json must be a schema, not {quote(self.json)}", "json")
        for name in ("regex", "grammar"):
            if getattr(self, name) is not None:
                _check.text(name, getattr(self, name))
        if self.choice is not None:
            choices = _check.items("choice", self.choice, "a list of texts")
            if not choices or not all(isinstance(each, str) for each in choices):
                message = f"choice must be a list of texts, not {quote(self.choice)}"
                raise RequestError(message, "choice")
            object.__setattr__(self, "choice", cast(list[str], choices))
