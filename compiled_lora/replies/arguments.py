"""The grammar of a call's arguments, in its model's own dialect.

A schema that a dialect cannot hold exactly is written as JSON, which every format's parser reads.
"""

import contextlib
import re
from typing import Final

from ..api.structured_outputs import JsonSchema
from .lark import Lark, any_of
from .schemas import alternatives_of, properties_of, types_of

_ANNOTATIONS: Final = {"type", "title", "description", "default", "examples", "deprecated"}
_ANNOTATIONS_AT_THE_ROOT: Final = _ANNOTATIONS | {"$defs", "definitions", "$schema"}
_OBJECT: Final = _ANNOTATIONS_AT_THE_ROOT | {"properties", "required", "additionalProperties"}
_SCALARS: Final = {"integer", "number", "boolean", "null"}
_GEMMA_QUOTE: Final = '<|"|>'


class _NeedsJsonError(Exception):
    """The dialect cannot hold this schema."""


def arguments_grammar(lark: Lark, dialect: str, schema: JsonSchema) -> str:
    """An expression for arguments that fit a schema."""
    with contextlib.suppress(_NeedsJsonError, RecursionError):
        if dialect == "xml":
            return _xml(lark, schema)
        if dialect == "gemma":
            return _Gemma(lark, schema).members(schema)
    closed: JsonSchema = {}
    with contextlib.suppress(_NeedsJsonError):
        _members(schema)
        closed = {"additionalProperties": False}  # a function takes no argument that it lacks
    return lark.json({"type": "object", **closed, **schema})


def _members(schema: JsonSchema) -> dict[str, bool]:
    """For an object that has only the properties which it lists: whether each is required."""
    properties = properties_of(schema)
    required = schema.get("required", [])
    is_plain = schema.keys() <= _OBJECT and not schema.get("additionalProperties")
    is_plain &= schema.get("type", "object") == "object" and properties == schema.get(
        "properties", {}
    )
    if not (is_plain and isinstance(required, list) and {*map(str, required)} <= properties.keys()):
        raise _NeedsJsonError
    wanted = set(map(str, required))
    return {name: name in wanted for name in properties}


def _text(lark: Lark, schema: JsonSchema, closing: str) -> str:
    """A string without its quotes or escapes, and then what closes it."""
    constraints = {name: value for name, value in schema.items() if name not in _ANNOTATIONS}
    if not constraints:
        return lark.text_until(closing)
    values = constraints.get("enum", [constraints.get("const")])
    is_listed = isinstance(values, list) and values and all(isinstance(v, str) for v in values)
    if len(constraints) > 1 or not (isinstance(values, list) and is_listed):
        raise _NeedsJsonError
    return any_of(lark.literal(value + closing) for value in values)


def _xml(lark: Lark, root: JsonSchema) -> str:
    """`<parameter=KEY>`, a string as it is or another value in JSON, and `</parameter>`."""
    closing = "\n</parameter>"
    definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
    parameters = []
    for name, is_required in _members(root).items():
        schema = properties_of(root)[name]
        types = types_of(schema, root)
        if not re.fullmatch(r"[^>\n]+", name) or "'#'" in repr(schema):
            raise _NeedsJsonError
        if "string" not in types:
            value = f"{lark.json({**schema, **definitions})} {lark.literal(closing)}"
        elif types <= {"string", "null"}:
            value = any_of(
                lark.literal(f"null{closing}")
                if types_of(each, root) == {"null"}
                else _text(lark, each, closing)
                for each in _plain_alternatives(schema, root)
            )
        else:
            raise _NeedsJsonError
        parameter = " ".join([lark.literal(f"<parameter={name}>\n"), value, lark.literal("\n")])
        parameters.append(parameter if is_required else f"({parameter})?")
    return " ".join(parameters)


def _plain_alternatives(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema]:
    """Those of a schema, if nothing beside them constrains the value further."""
    alternatives = alternatives_of(schema, root)
    if alternatives is None:
        return [schema]
    is_only_a_choice = len(schema.keys() - _ANNOTATIONS) == 1 and "oneOf" not in schema
    if not (is_only_a_choice or isinstance(schema.get("type"), list)):
        raise _NeedsJsonError
    return [plain for each in alternatives for plain in _plain_alternatives(each, root)]


class _Gemma:
    """JSON with bare keys in alphabetical order, no spaces, and a token for a string's quotes."""

    def __init__(self, lark: Lark, root: JsonSchema) -> None:
        self._lark = lark
        self._root = root
        self._rule_of: dict[int, tuple[JsonSchema, str]] = {}
        """By a schema's identity, so that one which is referred to twice is written once."""

    def members(self, schema: JsonSchema) -> str:
        lark = self._lark
        # What may still come: as the object's first member, and after another.
        first = rest = lark.literal("")
        members = sorted(_members(schema).items(), key=lambda member: member[0].lower())
        for name, is_required in reversed(members):
            if not re.fullmatch(r"\w+", name):
                raise _NeedsJsonError
            value = self._value(properties_of(schema)[name])
            onwards = lark.rule(f"{lark.literal(f'{name}:')} {value} {rest}")
            first = lark.rule(onwards if is_required else f"{onwards} | {first}")
            rest = lark.rule(f'"," {onwards}' if is_required else f'"," {onwards} | {rest}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: JsonSchema) -> str:
        if id(schema) not in self._rule_of:
            name = self._lark.rule('""')
            self._rule_of[id(schema)] = (schema, name)
            alternatives = _plain_alternatives(schema, self._root)
            is_plain = alternatives == [schema]
            body = self._plain(schema) if is_plain else any_of(map(self._value, alternatives))
            self._lark.rule(body, name)
        return self._rule_of[id(schema)][1]

    def _plain(self, schema: JsonSchema) -> str:
        lark = self._lark
        types = types_of(schema, self._root)
        if types <= _SCALARS:
            return lark.json(schema)
        if types == {"string"}:
            return f"{lark.literal(_GEMMA_QUOTE)} {_text(lark, schema, _GEMMA_QUOTE)}"
        if types == {"object"} and "properties" in schema:
            return self.members(schema)
        items = schema.get("items")
        if (
            types == {"array"}
            and isinstance(items, dict)
            and schema.keys() <= {*_ANNOTATIONS, "items"}
        ):
            item = self._value(items)
            return f'"[" ({item} ("," {item})*)? "]"'
        raise _NeedsJsonError
