"""Turns settings that were written for vLLM into ours."""

from collections.abc import Callable, Mapping

from ...errors import ConfigError
from .rule import Table
from .settings import FURTHER_VALUES, KEYS, LORA_DEFAULTS, NESTED, SETTINGS


def translate(
    given: Mapping[str, object], table: Table = SETTINGS, spell: Callable[[str], str] = str
) -> dict[str, object]:
    """The settings without what the table accepts. Raises ConfigError for what it refuses.

    Names that it does not know are kept. `spell` gives a name as the user would write it.
    """
    settings = dict(given)
    _nest(settings, spell)
    for name, keys in KEYS.items():
        if isinstance(value := settings.get(name), Mapping):
            rest = _without_accepted(value, keys, name, spell)
            if rest and name in table:
                raise ConfigError(f"{spell(name)}.{min(rest, key=str)} is not supported", name)
            settings[name] = rest
    if settings.get("load_format") == "bitsandbytes":  # how older releases asked for it
        del settings["load_format"]
        settings["quantization"] = settings.get("quantization") or "bitsandbytes"
    if settings.get("enable_lora") is False:
        for name, default in LORA_DEFAULTS.items():
            if settings.get(name) == default:
                del settings[name]
    listed = {name: row for name, row in FURTHER_VALUES.items() if row.lists(settings.get(name))}
    return _without_accepted(settings, {**table, **listed}, None, spell)


def _nest(settings: dict[str, object], spell: Callable[[str], str]) -> None:
    for name, (parent, key) in NESTED.items():
        if (value := settings.pop(name, None)) is None:
            continue
        others = settings.get(parent) or {}
        if not isinstance(others, Mapping) or key in others:
            raise ConfigError(f"{spell(name)} contradicts {spell(parent)}: give only one", name)
        settings[parent] = {**others, key: value}


def _without_accepted(
    given: Mapping[str, object], table: Table, parent: str | None, spell: Callable[[str], str]
) -> dict[str, object]:
    for name, value in given.items():
        if option := table.get(name):
            shown = f"{spell(parent)}.{name}" if parent else spell(name)
            if not option.accepts(shown, value):
                raise ConfigError(option.refusal(shown), parent or name)
    return {name: value for name, value in given.items() if name not in table}
