"""`compiled-lora warmup`: fill the compile cache, and show where start-up's time goes."""

import argparse
import dataclasses
import json
import time

from ..api.config import EngineConfig
from ..compiler.cache import Cache
from ..errors import ConfigError
from ..utils.plural import counted
from .flags import Subcommands, add_engine_flags, engine_settings, start_llm


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Fill the compile cache, so that the next start is warm."
    parser = commands.add_parser("warmup", help=text, description=text)
    parser.set_defaults(run=run)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    config = EngineConfig.from_arguments(options.model, engine_settings(options))
    if not config.compile or config.debug_dump_dir:
        raise ConfigError("warmup fills the cache, which --no-compile and --debug-dump-dir pass by")
    root = Cache(config.cache_dir).root
    began = time.perf_counter()
    with start_llm(options, needs_text=False) as llm:
        total = time.perf_counter() - began
        stats = llm.compile_stats
    if stats.cache_key is None:
        raise ConfigError(f"the compiled code could not be stored in {root}")

    seconds = dict(stats.seconds)
    seconds["other"] = total - sum(seconds.values())
    if options.json:
        report = {"seconds": seconds, "total_seconds": total, "cache_dir": str(root)}
        print(json.dumps(dataclasses.asdict(stats) | report))
        return
    width = max(map(len, seconds))
    for phase, value in (*seconds.items(), ("total", total)):
        print(f"{phase:{width}} {value:8.2f} s")
    print(f"{counted(stats.pieces_compiled, 'piece')} compiled and {stats.pieces_loaded} loaded")
    print(f"entry {stats.cache_key} in {root}")
