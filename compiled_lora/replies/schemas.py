"""Reads what a tool's JSON schema says of its values' types. It takes any JSON without raising."""

from typing import Final

from ..api.structured_outputs import JsonSchema
from ..utils.json_pointer import resolve

_TYPE_NAMES: Final = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_ALTERNATIVES: Final = 256


def properties_of(schema: JsonSchema) -> dict[str, JsonSchema]:
    properties = schema.get("properties")
    items = properties.items() if isinstance(properties, dict) else ()
    return {name: each for name, each in items if isinstance(each, dict)}


def alternatives_of(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema] | None:
    """What a `$ref`, an `anyOf` or a list of types stands for. None for any other schema."""
    match schema:
        case {"$ref": str(reference)}:
            target = resolve(reference, root)
            return [target] if isinstance(target, dict) else None
        case {"anyOf": list(each)} | {"oneOf": list(each)}:
            return each if each and all(isinstance(one, dict) for one in each) else None
        case {"type": [_, *_] as names}:
            return [{**schema, "type": str(name)} for name in names]
    return None


def types_of(schema: JsonSchema, root: JsonSchema) -> set[str]:
    """The JSON types that a value may have: all of them, if the schema does not say."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        each = pending.pop()
        if alternatives := alternatives_of(each, root):
            pending += alternatives
        else:
            types |= _own_types(each)
        if not pending:
            return types
    return set(_TYPE_NAMES.values())


def _own_types(schema: JsonSchema) -> set[str]:
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"enum": list(values)}:
            return {_TYPE_NAMES[type(value)] for value in values}
        case {"const": value}:
            return {_TYPE_NAMES[type(value)]}
    return set(_TYPE_NAMES.values())
