"""What the commands have in common: one flag for each engine setting."""

import argparse
import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ..api.config import EngineConfig, own_settings
from ..llm import LLM
from .parser import VLLM_OPTIONS, VLLM_TABLE, flag_of
from .values import json_argument, size_argument

_FIELDS = [field for field in dataclasses.fields(EngineConfig) if field.name != "model"]


class Subcommands(Protocol):
    """What `add_subparsers` gives, whose own type is private."""

    def add_parser(
        self, name: str, *, help: str | None, description: str | None
    ) -> argparse.ArgumentParser: ...


def add_switch(add_argument: Callable[..., object], flag: str, text: str) -> None:
    """Add a flag that is off by default, with its `--no-` form."""
    add_argument(flag, action=argparse.BooleanOptionalAction, default=False, help=text)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add the model's name, and the fields of `EngineConfig` as flags."""
    parser.add_argument("model", metavar="MODEL", help="A folder or a Hub id.")
    parser.add_argument(
        "--model", dest="model", default=argparse.SUPPRESS, help="In place of the first argument."
    )
    parser.add_argument(
        "--config",
        metavar="FILE.yaml",
        help="Flags, as `name: value`. The command line overrides them.",
    )
    parser.epilog = (
        "Flags take underscores too, and vLLM's short forms such as -tp. N may be a size: 32k is "
        "32,000 and 32K is 32,768. --FLAG.KEY VALUE sets one key of a flag's JSON."
    )
    group = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    for field in _FIELDS:
        kind, *_ = typing.get_args(field.type) or (field.type,)
        how: dict[str, Any] = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "NAME")}
        if kind is int:
            how["type"] = size_argument
        elif field.name.endswith("_dir"):
            how["metavar"] = "DIR"
        elif dataclasses.is_dataclass(kind) or typing.get_origin(kind) is Mapping:
            how = {"type": json_argument, "metavar": "JSON"}
        elif kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif field.default == ():
            how["nargs"] = "+"
        default = "" if field.default in (None, ()) else f" Default: {field.default}."
        group.add_argument(flag_of(field.name), help=field.metadata["help"] + default, **how)
    group.add_argument(
        "--enforce-eager", action=argparse.BooleanOptionalAction, help="The same as --no-compile."
    )


def engine_settings(options: argparse.Namespace) -> dict[str, object]:
    """The settings that were given. It is here that vLLM's other flags are logged or refused."""
    names = ["enforce_eager", *(field.name for field in _FIELDS)]
    given = {name: getattr(options, name) for name in names if hasattr(options, name)}
    given = {name: value for name, value in given.items() if value != "None"}  # as in vLLM
    return own_settings(given | getattr(options, VLLM_OPTIONS, {}), VLLM_TABLE, flag_of)


def start_llm(options: argparse.Namespace, *, needs_text: bool = True, **overrides: object) -> LLM:
    """The engine that a command's flags describe."""
    settings = engine_settings(options) | overrides
    if not needs_text and settings.keys().isdisjoint({"tokenizer", "tokenizer_revision"}):
        settings.setdefault("skip_tokenizer_init", True)
    return LLM(options.model, **settings)
