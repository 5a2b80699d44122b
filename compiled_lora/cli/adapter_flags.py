"""`--lora-modules`, in vLLM's two forms."""

import argparse
import os
import re
from collections.abc import Sequence

from ..api.adapter_url import url_fault
from ..api.vllm_options import accepts_field
from ..errors import ConfigError, quote
from ..utils.strict_json import parse_json


def add_adapter_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=PATH",
        help='Adapters, each a folder, a Hub id or a URL. Also as {"name": NAME, "path": PATH}.',
    )


def parse_adapters(entries: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """The flag's paths by name. No name may be one of `taken`."""
    adapters: dict[str, str] = {}
    for entry in entries:
        name, path = (
            _from_json(entry) if entry.lstrip().startswith("{") else entry.partition("=")[::2]
        )
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise ConfigError(f"--lora-modules takes NAME=PATH, not {_shown(entry)}")
        try:
            name.encode()
            os.fsencode(path)
        except UnicodeError as error:
            raise ConfigError(f"--lora-modules {_shown(entry)}: {error}") from None
        if fault := url_fault(path):
            raise ConfigError(f"the URL of {quote(name)} in --lora-modules is refused: {fault}")
        if name in adapters or name in taken:
            raise ConfigError(f"the name {quote(name)} in --lora-modules is taken")
        adapters[name] = path
    return adapters


def _from_json(entry: str) -> tuple[object, object]:
    try:
        fields = parse_json(entry)
    except ValueError as error:
        raise ConfigError(f"--lora-modules {_shown(entry)} is not JSON: {error}") from None
    assert isinstance(fields, dict)  # it starts with a brace
    # There is one base model, so its name says nothing.
    others = fields.keys() - {"name", "path", "base_model_name"}
    if unknown := [name for name in others if not accepts_field(name, fields[name])]:
        listed = quote(sorted(unknown))
        raise ConfigError(f"--lora-modules has fields that are not supported: {listed}")
    return fields.get("name"), fields.get("path")


def _shown(entry: str) -> str:
    """An entry up to its URL, if it has one, which may hold credentials."""
    return quote(re.sub(r"(?s)://.*", "://...", entry))
