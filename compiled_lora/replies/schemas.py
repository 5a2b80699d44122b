"""Reads what a tool's JSON schema says of its values' types. It takes any JSON without raising."""

from typing import Final, NamedTuple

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
_NUMBERS: Final = {"integer", "number"}
_ANNOTATIONS: Final = {"title", "description", "default", "examples", "deprecated"}
_MAX_ALTERNATIVES: Final = 64
"""A few `$ref`s can stand for any number of them."""


class Alternatives(NamedTuple):
    """What a schema comes to, once its `$ref`s, `anyOf`s and lists of types are followed."""

    schemas: list[JsonSchema]
    is_exact: bool
    """Whether a value that fits one of them is sure to fit the whole."""


def constraints_of(schema: JsonSchema) -> dict[str, object]:
    """Its keywords, but for its type and those that only describe."""
    return {name: schema[name] for name in schema.keys() - _ANNOTATIONS - {"type"}}


def properties_of(schema: JsonSchema) -> dict[str, JsonSchema]:
    properties = schema.get("properties")
    items = properties.items() if isinstance(properties, dict) else ()
    return {name: each for name, each in items if isinstance(each, dict)}


def alternatives_of(schema: JsonSchema, root: JsonSchema) -> Alternatives:
    plain: list[JsonSchema] = []
    is_exact = True
    reached = [schema]
    for each in reached:  # which grows
        if branches := _branches_of(each, root):
            is_only_a_choice = each.keys() - _ANNOTATIONS in ({"$ref"}, {"anyOf"})
            is_exact &= is_only_a_choice or _lists_types(each)
            reached += branches
        else:
            plain.append(each)
        if len(reached) > _MAX_ALTERNATIVES:
            return Alternatives([{}], is_exact=False)
    return Alternatives(plain, is_exact)


def types_of(schema: JsonSchema, root: JsonSchema) -> set[str]:
    """The JSON types that a value may have: all of them, if the schema does not say."""
    return {name for each in alternatives_of(schema, root).schemas for name in _own_types(each)}


def _branches_of(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema]:
    match schema:
        case {"type": list(names)} if _lists_types(schema):
            branches: list[JsonSchema] = [{**schema, "type": str(name)} for name in names]
            return [each for each in map(_with_fitting_values, branches) if each]
        case {"$ref": str(reference)} if isinstance(target := resolve(reference, root), dict):
            return [target]
        case {"anyOf": list(each)} | {"oneOf": list(each)}:
            return [one if isinstance(one, dict) else {} for one in each[:_MAX_ALTERNATIVES]]
    return []


def _with_fitting_values(schema: JsonSchema) -> JsonSchema | None:
    """A schema of one type, less the listed values of other types. None if that leaves none."""
    values = schema.get("enum")
    if not isinstance(values, list) or len(values) > _MAX_ALTERNATIVES:
        return schema
    kinds = _NUMBERS if schema["type"] in _NUMBERS else {schema["type"]}
    fitting = [value for value in values if _TYPE_NAMES[type(value)] in kinds]
    return {**schema, "enum": fitting} if fitting else None


def _lists_types(schema: JsonSchema) -> bool:
    names = schema.get("type")
    return isinstance(names, list) and len(names) <= len(_TYPE_NAMES) and "const" not in schema


def _own_types(schema: JsonSchema) -> set[str]:
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"enum": list(values)}:
            return {_TYPE_NAMES[type(value)] for value in values[:_MAX_ALTERNATIVES]}
        case {"const": value}:
            return {_TYPE_NAMES[type(value)]}
    return set(_TYPE_NAMES.values())
