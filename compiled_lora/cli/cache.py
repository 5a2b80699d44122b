"""`compiled-lora cache`: look into the compile cache, and tidy it."""

import argparse
import sys
import time
from collections.abc import Callable

from ..api.config import EngineConfig
from ..compiler.cache import Cache, DamagedError, key_of
from ..compiler.ingredients import Ingredients, readable
from ..errors import ConfigError
from ..utils.checks import Checker
from ..utils.plural import counted
from .flags import Subcommands, add_engine_flags, engine_settings

_check = Checker(ConfigError)


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Inspect and tidy the compile cache."
    actions = commands.add_parser("cache", help=text, description=text).add_subparsers(
        required=True, metavar="ACTION"
    )

    def action(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        return parser

    add_engine_flags(action("explain", _explain))
    prune = action("prune", _prune)
    for parser in (action("list", _list), action("verify", _verify), prune):
        parser.add_argument("--cache-dir", metavar="DIR", help="The cache, if not the default one.")
    extent = prune.add_mutually_exclusive_group()
    extent.add_argument("--unused-days", type=float, metavar="N", help="Also those unused so long.")
    extent.add_argument("--all", dest="unused_days", action="store_const", const=0, help="All.")


def _list(options: argparse.Namespace) -> None:
    """List the entries, most recently used first."""
    cache = Cache(options.cache_dir)
    entries = cache.entries()
    for key, ingredients, size, last_used in entries:
        names = ("config.model_type", "config.num_hidden_layers", "dtype", "device")
        kind, layers, dtype, device = (readable(ingredients.get(n, "?")).strip('"') for n in names)
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_used))
        print(f"{key}  {size / 2**20:6.1f} MiB  {used}  {kind}, {layers} layers, {dtype}, {device}")
    print(f"{_entries(len(entries))} in {cache.root}")


def _damage(cache: Cache, key: str) -> str | None:
    try:
        cache.read(key)
    except (DamagedError, OSError) as error:
        return str(error)
    return None


def _verify(options: argparse.Namespace) -> None:
    """Check every file against its checksum. Exits with 1 if any entry is damaged."""
    cache = Cache(options.cache_dir)
    found = {entry.key: _damage(cache, entry.key) for entry in cache.entries()}
    for key, damage in found.items():
        print(f"{key}  {f'damaged: {damage}' if damage else 'ok'}")
    damaged = sum(map(bool, found.values()))
    print(f"{_entries(len(found))} in {cache.root}, {damaged} damaged")
    if damaged:
        sys.exit(1)


def _prune(options: argparse.Namespace) -> None:
    """Remove damaged entries and what killed processes left behind."""
    cutoff = float("-inf")
    if options.unused_days is not None:
        _check.number("--unused-days", options.unused_days, 0)
        cutoff = time.time() - options.unused_days * 86_400
    cache = Cache(options.cache_dir)
    doomed = [e for e in cache.entries() if e.last_used <= cutoff or _damage(cache, e.key)]
    removed = [entry for entry in doomed if cache.remove(entry.key)]
    size = sum(entry.size for entry in removed)
    partial = cache.remove_partial()
    print(
        f"removed {_entries(len(removed))} ({size / 2**20:.1f} MiB) "
        f"and {counted(partial, 'partial one')}"
    )


def _explain(options: argparse.Namespace) -> None:
    """Say whether a start with these settings would be warm. If not, say why and exit with 1."""
    config = EngineConfig.from_arguments(options.model, engine_settings(options))
    if not config.compile:
        raise ConfigError("a start that does not compile does not use the cache")
    cache = Cache(config.cache_dir)
    from ..engine.executors import cache_ingredients

    found = [_look_up(cache, ingredients) for ingredients in cache_ingredients(config)]
    for prefix, (is_hit, text) in zip(("", "draft: "), found, strict=False):
        print(f"{prefix}{'hit' if is_hit else 'miss'}: {text}")
    if not all(is_hit for is_hit, _ in found):
        sys.exit(1)


def _look_up(cache: Cache, ingredients: Ingredients) -> tuple[bool, str]:
    if not cache.holds(key := key_of(ingredients)):
        return False, cache.explain(ingredients)
    if damage := _damage(cache, key):
        return False, f"its entry is damaged: {damage}"
    return True, f"it would load compiled code from {cache.root}"


def _entries(number: int) -> str:
    return counted(number, "entry", "entries")
