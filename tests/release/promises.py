"""Lists what a program may rely on, one fact a line. At a release, keep the list:

python -m tests.release.promises > tests/release/promises-VERSION.txt
"""

import argparse
import dataclasses
import inspect
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import compiled_lora
from compiled_lora import cli
from compiled_lora.api.config import EngineConfig
from compiled_lora.engine.llm_engine import LLMEngine
from compiled_lora.passes import PASSES
from tests.models import make_model
from tests.server.conftest import serving
from tests.tiny_tokenizers import byte_level

_SETTINGS = {field.name for field in dataclasses.fields(EngineConfig)} - {"model"}
_UNDOCUMENTED = {"LLMEngine", "LLMEngine.advance", "LLMEngine.run_to_completion"}


def promises(model):
    """`model` needs a tokenizer."""
    yield from _python()
    config = EngineConfig.from_arguments("m", {})
    yield from (f"setting {name} = {getattr(config, name)!r}" for name in sorted(_SETTINGS))
    yield from (f"pass {name}" for name in PASSES)
    yield from _flags(cli.build_parser())
    yield from _server(model)


def _python():
    exports = {name: getattr(compiled_lora, name) for name in compiled_lora.__all__}
    for name, kind in (exports | {"LLMEngine": LLMEngine}).items():
        if not inspect.isclass(kind):
            continue
        if issubclass(kind, Exception):
            yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
            continue
        members = {f"{name}.{n}": each for n, each in inspect.getmembers(kind) if n[0] != "_"}
        for path, member in ({name: kind} | members).items():
            if path not in _UNDOCUMENTED and callable(member):
                yield from _parameters(path, member)
            elif isinstance(member, property):
                yield path


def _parameters(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{path} requires ({', '.join(p.name for p in parameters if p.default is p.empty)})"
    for index, each in enumerate(parameters):
        if each.default is not each.empty:
            place = f" at {index}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"{path} takes {each.name}={each.default!r}{place}"


def _flags(parser):
    """Each command's own. Every setting is a flag too."""
    for action in parser._actions:  # noqa: SLF001
        if isinstance(action, argparse._SubParsersAction):  # noqa: SLF001
            for command in action.choices.values():
                yield from _flags(command)
        elif action.dest not in {*_SETTINGS, "help"}:
            default = "" if action.default is argparse.SUPPRESS else f" = {action.default!r}"
            yield from (f"{parser.prog} {flag}{default}" for flag in action.option_strings)


def _server(model):
    with serving(model, "--allow-runtime-lora-updating", "--enable-control-routes") as server:
        server.post("completions", model="base", prompt="a").raise_for_status()
        for path, methods in server.http.get("/openapi.json").json()["paths"].items():
            yield from (f"route {method.upper()} {path}" for method in methods)
        for family in text_string_to_metric_families(server.http.get("/metrics").text):
            if family.name.startswith("compiled_lora:") and not family.name.endswith("_created"):
                yield f"{family.type} {family.name}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        byte_level().save_pretrained(make_model(Path(folder)))
        print(*promises(folder), sep="\n")
