"""The grammar of a call's arguments, in its model's own dialect.

A schema that a dialect cannot hold exactly is written as JSON, which every format's parser reads.
"""

import contextlib
import json
import re
from typing import Final

from ..api.structured_outputs import JsonSchema
from .formats import GEMMA_KEY, GEMMA_QUOTE
from .lark import Lark, any_of
from .schemas import alternatives_of, constraints_of, properties_of, types_of

_DEFINITIONS: Final = ("$defs", "definitions")
_OBJECT: Final = {*_DEFINITIONS, "$schema", "properties", "required", "additionalProperties"}
_SCALARS: Final = {"integer", "number", "boolean", "null"}
_OTHER_REFERENCE: Final = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MAX_SCHEMA_CHARACTERS: Final = 2**15
"""For a dialect, which follows `$ref`s in this process, at a cost that is more than linear."""
_XML_CLOSING: Final = "\n</parameter>"


class _NeedsJsonError(Exception):
    """The dialect cannot hold this schema."""


def held_arguments(lark: Lark, dialect: str, schema: JsonSchema) -> str:
    """An expression for arguments that fit a schema."""
    closed: JsonSchema = {}
    with contextlib.suppress(_NeedsJsonError, RecursionError):
        _members(schema)
        closed = {"additionalProperties": False}  # a function takes no argument that it lacks
        if dialect != "json" and len(json.dumps(schema)) <= _MAX_SCHEMA_CHARACTERS:
            return _xml(lark, schema) if dialect == "xml" else _Gemma(lark, schema).members(schema)
    return lark.json({**closed, **schema, "type": "object"})


def any_arguments(lark: Lark, dialect: str) -> str:
    """An expression for arguments that need only be well-formed."""
    if dialect == "json":
        return lark.json({"type": "object"})
    if dialect == "xml":
        opening = lark.terminal(r"/<parameter=[^>\n]+>\n/")
        return f'({opening} {lark.text_until(_XML_CLOSING)} "\\n")*'
    value = lark.rule('""')
    members = f'"{{" {_separated(f"/{GEMMA_KEY}:/ {value}")} "}}"'
    text = f"{lark.literal(GEMMA_QUOTE)} {lark.text_until(GEMMA_QUOTE)}"
    scalar = lark.json({"type": sorted(_SCALARS)})
    lark.rule(any_of([scalar, text, members, f'"[" {_separated(value)} "]"']), value)
    return members


def _separated(item: str) -> str:
    return f'({item} ("," {item})*)?'


def _members(schema: JsonSchema) -> dict[str, bool]:
    """For an object that has only the properties which it lists: whether each is required."""
    properties = properties_of(schema)
    required = schema.get("required", [])
    if not (
        constraints_of(schema).keys() <= _OBJECT
        and properties == schema.get("properties")
        and not schema.get("additionalProperties")
        and isinstance(required, list)
        and (wanted := set(map(str, required))) <= properties.keys()
    ):
        raise _NeedsJsonError
    return {name: name in wanted for name in properties}


def _text(lark: Lark, schema: JsonSchema, closing: str) -> str:
    """A string without its quotes or escapes, and then what closes it."""
    constraints = constraints_of(schema)
    if not constraints:
        return lark.text_until(closing)
    values = constraints.get("enum", [constraints.get("const")])
    if not (len(constraints) == 1 and isinstance(values, list) and {*map(type, values)} == {str}):
        raise _NeedsJsonError
    return any_of(lark.literal(value + closing) for value in values)


def _xml(lark: Lark, root: JsonSchema) -> str:
    """`<parameter=KEY>`, a string as it is or another value in JSON, and `</parameter>`."""
    properties = properties_of(root)
    parameters = []
    for name, is_required in _members(root).items():
        if not re.fullmatch(r"[^>\n]+", name):
            raise _NeedsJsonError
        opening = lark.literal(f"<parameter={name}>\n")
        parameter = f'{opening} {_xml_value(lark, properties[name], root)} "\\n"'
        parameters.append(lark.rule(parameter) + ("" if is_required else "?"))
    return " ".join(parameters)


def _xml_value(lark: Lark, schema: JsonSchema, root: JsonSchema) -> str:
    types = types_of(schema, root)
    if "string" not in types:
        if '"$ref"' in json.dumps(schema):
            schema = {**schema, **{name: root[name] for name in _DEFINITIONS if name in root}}
        if _OTHER_REFERENCE.search(json.dumps(schema)):  # which means nothing out of its root
            raise _NeedsJsonError
        return f"{lark.json(schema)} {lark.literal(_XML_CLOSING)}"
    if not types <= {"string", "null"}:
        raise _NeedsJsonError
    return any_of(
        lark.literal(f"null{_XML_CLOSING}")
        if types_of(each, root) == {"null"}
        else _text(lark, each, _XML_CLOSING)
        for each in _exact_alternatives(schema, root)
    )


def _exact_alternatives(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema]:
    schemas, is_exact = alternatives_of(schema, root)
    if not is_exact:
        raise _NeedsJsonError
    return schemas


class _Gemma:
    """JSON with bare keys in alphabetical order, no spaces, and a token for a string's quotes."""

    def __init__(self, lark: Lark, root: JsonSchema) -> None:
        self._lark = lark
        self._root = root
        self._rule_of: dict[int, tuple[JsonSchema, str]] = {}
        """By a schema's identity, so that one which is referred to twice is written once."""

    def members(self, schema: JsonSchema) -> str:
        lark = self._lark
        properties = properties_of(schema)
        # What may still come: as the object's first member, and after another.
        first = rest = lark.literal("")
        members = sorted(_members(schema).items(), key=lambda member: member[0].lower())
        for name, is_required in reversed(members):
            if not re.fullmatch(GEMMA_KEY, name):
                raise _NeedsJsonError
            value = self._value(properties[name])
            onwards = lark.rule(f"{lark.literal(f'{name}:')} {value} {rest}")
            first = lark.rule(onwards if is_required else f"{onwards} | {first}")
            rest = lark.rule(f'"," {onwards}' if is_required else f'"," {onwards} | {rest}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: JsonSchema) -> str:
        if id(schema) not in self._rule_of:
            name = self._lark.rule('""')
            self._rule_of[id(schema)] = (schema, name)
            alternatives = _exact_alternatives(schema, self._root)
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
            return f"{lark.literal(GEMMA_QUOTE)} {_text(lark, schema, GEMMA_QUOTE)}"
        if types == {"object"}:
            return self.members(schema)
        match constraints_of(schema):
            case {"items": dict(item), **others} if types == {"array"} and not others:
                return f'"[" {_separated(self._value(item))} "]"'
        raise _NeedsJsonError
