"""Lists the options in a vLLM source tree that neither we nor `api/vllm_options` know.

    python -m tools.vllm_options PATH/TO/vllm-checkout

It also lists those that the table would refuse at vLLM's default, and exits with 1 if it has listed
any. The source is parsed and never imported.
"""

import argparse
import ast
import dataclasses
import importlib
import logging
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from compiled_lora import SamplingParams, server
from compiled_lora.api.config import EngineConfig
from compiled_lora.api.vllm_options.fields import FIELDS
from compiled_lora.api.vllm_options.flags import ALIASES
from compiled_lora.api.vllm_options.rule import Table
from compiled_lora.api.vllm_options.settings import NESTED, SETTINGS
from compiled_lora.cli import run_batch, serve
from compiled_lora.cli.parser import VLLM_TABLE, Parser
from compiled_lora.server.protocols.body import Body

FOLDERS = ("config", "engine", "entrypoints")
FLAG_FILES = ("engine/arg_utils.py", "entrypoints/common/cli_args.py", "entrypoints/cli/serve.py")
ENGINE_CLASSES = ("EngineArgs", "AsyncEngineArgs")
FRONTEND_CLASSES = ("BaseFrontendArgs", "FrontendArgs", "BatchFrontendArgs")
REQUEST_CLASSES = (
    *("ChatCompletionRequest", "CompletionRequest", "StreamOptions", "ResponsesRequest"),
    *("AnthropicMessagesRequest", "AnthropicCountTokensRequest", "DetokenizeRequest"),
    *("TokenizeCompletionRequest", "TokenizeChatRequest"),
    *("LoadLoRAAdapterRequest", "UnloadLoRAAdapterRequest"),
)

Defaults = dict[str, object]
"""Options by name. A default that is not a literal counts as None."""


class Source:
    """The classes and flags of vLLM's package."""

    def __init__(self, package: Path) -> None:
        self._package = package
        paths = [path for name in FOLDERS for path in sorted((package / name).rglob("*.py"))]
        self._classes = {
            node.name: node
            for path in (*paths, package / "sampling_params.py")
            for node in ast.parse(path.read_bytes()).body
            if isinstance(node, ast.ClassDef)
        }

    def fields(self, *class_names: str) -> Defaults:
        return {
            name: self._default(value)
            for class_name in class_names
            for name, value in self._assignments(class_name).items()
            if not name.startswith("_")
        }

    def llm_arguments(self) -> Defaults:
        methods = (node for node in self._classes["LLM"].body if isinstance(node, ast.FunctionDef))
        given = next(method for method in methods if method.name == "__init__").args
        pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        return {argument.arg: self._default(value) for argument, value in pairs}

    def flags(self) -> Defaults:
        """Those that `add_argument` is given by name. A short one keeps its dash."""
        found: Defaults = {}
        for path in FLAG_FILES:
            for node in ast.walk(ast.parse((self._package / path).read_bytes())):
                match node:
                    case ast.Call(func=ast.Attribute(attr="add_argument"), args=arguments):
                        names = (a.value for a in arguments if isinstance(a, ast.Constant))
                        found |= {_name_of(flag): None for flag in names if flag.startswith("-")}
        return found

    def _assignments(self, class_name: str) -> dict[str, ast.expr | None]:
        if class_name not in self._classes:
            sys.exit(f"vLLM has no class {class_name} any more: update this tool")
        body = self._classes[class_name].body
        return {ast.unparse(n.target): n.value for n in body if isinstance(n, ast.AnnAssign)}

    def _default(self, node: ast.expr | None) -> object:
        match node:
            case ast.Constant(value=value) if value is not ...:
                return value
            case (
                ast.Attribute(ast.Name(owner), name)
                | ast.Call(args=[ast.Name(owner), ast.Constant(name)])
            ) if owner in self._classes:
                return self._default(self._assignments(owner).get(name))
            case ast.Call(keywords=keywords):
                return self._default(next((k.value for k in keywords if k.arg == "default"), None))
        return None


def _name_of(flag: str) -> str:
    return flag[2:].replace("-", "_") if flag.startswith("--") else flag


def own_flags() -> set[str]:
    commands = Parser().add_subparsers()
    for command in (serve, run_batch):
        command.register(commands)
    helps = " ".join(parser.format_help() for parser in commands.choices.values())
    return set(map(_name_of, re.findall(r"(?:^  |, )(--?\w[\w-]*)", helps, re.MULTILINE)))


def own_request_fields() -> set[str]:
    """The fields of every body that the server reads."""
    for module in pkgutil.walk_packages(server.__path__, f"{server.__name__}."):
        if module.name.rpartition(".")[2] not in ("ingress", "replica"):  # these import Ray
            importlib.import_module(module.name)

    def fields(kind: type[Body]) -> set[str]:
        return set(kind.model_fields).union(*map(fields, kind.__subclasses__()))

    return fields(Body)


def findings(kind: str, theirs: Defaults, ours: Iterable[str], table: Table) -> Iterator[str]:
    for name in sorted(theirs.keys() - set(ours)):
        if name not in table:
            yield f"{kind} {name}: unknown"
        elif not table[name].accepts(name, theirs[name]):
            yield f"{kind} {name}: refused at its default, {theirs[name]!r}"


def compare(source: Source) -> Iterator[str]:
    settings = ["enforce_eager", *NESTED, *(f.name for f in dataclasses.fields(EngineConfig))]
    arguments = source.fields(*ENGINE_CLASSES) | source.llm_arguments()
    yield from findings("setting", arguments, settings, SETTINGS)
    flags = source.flags() | source.fields(*FRONTEND_CLASSES)
    yield from findings("flag", flags, [*own_flags(), *NESTED, *map(_name_of, ALIASES)], VLLM_TABLE)
    sampling = [field.name for field in dataclasses.fields(SamplingParams)]
    yield from findings("sampling field", source.fields("SamplingParams"), sampling, FIELDS)
    requests = source.fields(*REQUEST_CLASSES)
    yield from findings("request field", requests, own_request_fields(), FIELDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tree", type=Path, help="The folder that holds the package vllm.")
    package = parser.parse_args().tree / "vllm"
    if not (package / "sampling_params.py").is_file():
        parser.error(f"{package} is not vLLM's package")
    logging.disable(logging.WARNING)
    lines = list(compare(Source(package)))
    print("\n".join(lines) or "The table covers every option.")
    sys.exit(bool(lines))


if __name__ == "__main__":
    main()
