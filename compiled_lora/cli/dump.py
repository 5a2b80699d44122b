"""`compiled-lora dump`: compile a model and write out every stage."""

import argparse
from pathlib import Path

from ..errors import ConfigError
from .flags import Subcommands, add_engine_flags, start_llm


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Compile a model afresh and write out every stage, with an index."
    parser = commands.add_parser("dump", help=text, description=text)
    parser.set_defaults(run=run)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    if hasattr(options, "debug_dump_dir"):
        raise ConfigError("dump writes to --out: leave --debug-dump-dir out")
    start_llm(options, needs_text=False, debug_dump_dir=options.out).close()
    print(f"Start with {options.out / 'README.md'}")
