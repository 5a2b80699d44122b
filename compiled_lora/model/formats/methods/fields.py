"""Reads the fields of a quantization_config, which are JSON that anyone may have written."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar, overload

from ....errors import ConfigError, UnsupportedModelError, quote

_T = TypeVar("_T")
_KINDS = {bool: "true or false", int: "an integer", str: "text", list: "a list", dict: "an object"}


class Fields:
    """One JSON object. It checks each field's type, and knows which fields nobody has read."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"{path} must be an object, not {quote(values)}")
        self._values: Mapping[str, object] = values
        self._path = path
        self._read: set[str] = set()
        self._children: list[Fields] = []

    @overload
    def get(self, name: str, kind: type[_T]) -> _T | None: ...

    @overload
    def get(self, name: str, kind: type[_T], default: _T) -> _T: ...

    def get(self, name: str, kind: type[_T], default: _T | None = None) -> _T | None:
        """A field's value. One that is null counts as missing."""
        value = self.raw(name)
        if value is None:
            return default
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise self.invalid(name, _KINDS[kind])
        return value

    def raw(self, name: str) -> object:
        """A field that may have several types."""
        self._read.add(name)
        return self._values.get(name)

    def choice(self, name: str, supported: Collection[_T], default: _T | None = None) -> _T:
        """A field of which only some values are supported. The case of text does not count."""
        value = self.raw(name)
        if value is None and default is None:
            raise ConfigError(f"{self._path} lacks {name}")
        given = default if value is None else value
        for option in supported:
            if _folded(option) == _folded(given):
                return option
        raise self.unsupported(name, supported)

    def texts(self, *names: str) -> list[str]:
        """The items of lists of text, under any of these names."""
        found = []
        for name in names:
            items = self.get(name, list, [])
            if not all(isinstance(item, str) for item in items):
                raise self.invalid(name, "a list of text")
            found += items
        return found

    def sizes(self, name: str) -> tuple[int, int] | None:
        """A block's outputs and inputs."""
        match self.raw(name):
            case None:
                return None
            case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
                return outputs, inputs
            case str(text) if found := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text):
                return int(found[1]), int(found[2])
        raise self.invalid(name, "two positive integers")

    def group_size(self, default: int | None) -> int | None:
        """None, which configs write as -1, is all of a row."""
        size = self.get("group_size", int)
        if size is not None and size != -1 and size < 1:
            raise self.invalid("group_size", "positive, or -1")
        return default if size is None else None if size == -1 else size

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            message = f"{self._path} has {quote(text)}, which is no regular expression: {error}"
            raise ConfigError(message) from error

    def child(self, name: str) -> "Fields | None":
        value = self.raw(name)
        if value is None:
            return None
        self._children.append(Fields(value, f"{self._path}.{name}"))
        return self._children[-1]

    def children(self, name: str) -> dict[str, "Fields"]:
        """The objects that are the values of one field's object."""
        parent = self.child(name)
        if parent is None:
            return {}
        return {key: child for key in parent if (child := parent.child(key)) is not None}

    def refuse(self, *names: str) -> None:
        """Refuse features that these fields turn on."""
        for name in names:
            if self.raw(name):
                raise self.unsupported(name)

    def skip(self, *names: str) -> None:
        """Accept fields that do not bear on the weights' values, such as calibration's."""
        self._read.update(names)

    def unread(self) -> list[str]:
        own = [f"{self._path}.{name}" for name in self if name not in self._read]
        return own + [path for child in self._children for path in child.unread()]

    def invalid(self, name: str, expected: str) -> ConfigError:
        value = quote(self._values.get(name))
        return ConfigError(f"{self._path}.{name} must be {expected}, not {value}")

    def unsupported(self, name: str, supported: Collection[object] = ()) -> UnsupportedModelError:
        message = f"{self._path}.{name} is {quote(self._values.get(name))}, which is not supported"
        listed = ", ".join(map(repr, supported))
        return UnsupportedModelError(f"{message}: only {listed}" if supported else message)

    def __iter__(self) -> Iterator[str]:
        """The names of the fields that are not null."""
        return (name for name, value in self._values.items() if value is not None)


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value
