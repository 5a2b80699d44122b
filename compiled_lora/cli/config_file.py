"""Reads `--config FILE.yaml`, which holds flags as `name: value`."""

import json
from pathlib import Path
from typing import NamedTuple

import yaml

from ..errors import ConfigError, quote

_BOOLEAN = "tag:yaml.org,2002:bool"
_NULL = "tag:yaml.org,2002:null"


class Entry(NamedTuple):
    """One flag of the file."""

    name: str
    values: list[str]
    """As they would be typed. They are as written, where YAML would make 1.10 the number 1.1."""
    switch: bool | None
    """The value, if YAML reads it as a boolean."""
    place: str
    """The file and the line, for messages."""


def read_config_file(path: str) -> list[Entry]:
    """The file's flags, less those that have no value. Raises ConfigError."""
    try:
        with Path(path).open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold flags as `name: value`")
        entries = [_entry(key, node, path) for key, node in root.value]
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"cannot read --config {quote(path)}: {cause}") from None
    return [entry for entry in entries if entry.values]


def _entry(key: yaml.Node, node: yaml.Node, path: str) -> Entry:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return Entry(
        name=_text(key),
        values=[_text(item) for item in items if item.tag != _NULL],
        switch=bool(_value(node)) if node.tag == _BOOLEAN else None,
        place=f"{path}, line {key.start_mark.line + 1}",
    )


def _text(node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else json.dumps(_value(node))


def _value(node: yaml.Node) -> object:
    return yaml.safe_load(yaml.serialize(node))
