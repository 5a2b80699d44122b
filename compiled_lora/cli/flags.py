"""What the commands have in common: one flag for each engine setting."""

import argparse
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, Protocol

from ..api.config import EngineConfig
from ..llm import LLM
from ..utils.strict_json import parse_json

_FIELDS = [field for field in dataclasses.fields(EngineConfig) if field.name != "model"]


class Subcommands(Protocol):
    """What `add_subparsers` gives, whose own type is private."""

    def add_parser(
        self, name: str, *, help: str | None, description: str | None
    ) -> argparse.ArgumentParser: ...


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add the model's name, and the fields of `EngineConfig` as flags."""
    parser.add_argument("model", metavar="MODEL", help="A folder or a Hub id.")
    group = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    for field in _FIELDS:
        kind, *_ = typing.get_args(field.type) or (field.type,)
        how: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "NAME")}
        if field.name.endswith("_dir"):
            how["metavar"] = "DIR"
        elif dataclasses.is_dataclass(kind) or typing.get_origin(kind) is Mapping:
            how = {"type": json_argument, "metavar": "JSON"}
        elif kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif field.default == ():
            how["nargs"] = "+"
        default = "" if field.default in (None, ()) else f" Default: {field.default}."
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, help=field.metadata["help"] + default, **how)
    group.add_argument("--enforce-eager", action="store_true", help="The same as --no-compile.")


def json_argument(text: str) -> object:
    try:
        return parse_json(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None


def engine_settings(options: argparse.Namespace) -> dict[str, object]:
    """The settings that were given."""
    names = ["enforce_eager", *(field.name for field in _FIELDS)]
    return {name: getattr(options, name) for name in names if hasattr(options, name)}


def start_llm(options: argparse.Namespace, *, needs_text: bool = True, **overrides: object) -> LLM:
    """The engine that a command's flags describe."""
    settings = engine_settings(options) | overrides
    if not needs_text and "tokenizer" not in settings:
        settings.setdefault("skip_tokenizer_init", True)
    return LLM(options.model, **settings)
