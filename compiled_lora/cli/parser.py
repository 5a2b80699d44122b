"""A parser that takes launch lines as vLLM's does."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import Final, NoReturn

from ..api.vllm_options.flags import ALIASES, FLAGS
from ..api.vllm_options.settings import NESTED, SETTINGS
from ..errors import ConfigError, quote
from .config_file import Entry, read_config_file
from .values import any_argument, json_argument

VLLM_TABLE: Final = {**SETTINGS, **FLAGS}
VLLM_OPTIONS: Final = "vllm_options"
"""The namespace's dict of the flags that were given and that only vLLM has."""

_FLAG = re.compile(
    r"(?P<flag>--?[a-zA-Z][\w-]*)(?P<keys>(\.[\w-]+)+\+?)?(?P<value>=.*)?", re.DOTALL
)
_RELEASED_ABBREVIATIONS = {
    "--al": "--allow-runtime-lora-updating",
    "--di": "--disabled-passes",
    "--co": "--compile",
    "--g": "--gpu-memory-utilization",
    "--no-t": "--no-trust-remote-code",
    "--to": "--tokenizer",
    "--tr": "--trust-remote-code",
}
"""The shortest that were unambiguous, before newer flags came to start in the same way."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Reads underscores as dashes. A command with `--model` also takes vLLM's forms and flags.

    A flag of vLLM's that the command lacks is added only once a line has it, so that it is not in
    the help and makes no abbreviation ambiguous.
    """

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        if args is None or self._subparsers:  # the words are for a command's own parser
            return super().parse_known_args(args, namespace)
        end = args.index("--") if "--" in args else len(args)
        words = [self._respell(word) for word in args[:end]]
        if self._takes_model:
            if (path := _value_of("--config", words)) is not None:
                # The flag itself ends the values of the file's last one.
                words = [*self._words_of_file(path, words), f"--config={path}", *words]
            if (model := _value_of("--model", words)) is not None:
                words.insert(0, model)
        options, unknown = super().parse_known_args([*words, *args[end:]], namespace)
        self._gather_keys(vars(options))
        return options, unknown

    def error(self, message: str) -> NoReturn:
        """End with one line, where argparse would bury it under every flag's usage."""
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")

    @property
    def _takes_model(self) -> bool:
        return "--model" in self._option_string_actions

    def _respell(self, word: str) -> str:
        """A word of the line as argparse is to see it. Any flag in it is then one that it knows."""
        if self._takes_model and re.fullmatch(r"-O\d", word):
            word = f"-O={word[-1]}"
        if not (match := _FLAG.fullmatch(word)) or not (flag := self._find(match["flag"])):
            return word
        if keys := match["keys"]:
            self._add_key_flag(flag, keys)
        return flag + (keys or "") + (match["value"] or "")

    def _find(self, written: str) -> str | None:
        """The full name of the flag that is meant, if there is just one."""
        flag = written.replace("_", "-")
        known = self._option_string_actions
        if self._takes_model and flag not in known:
            flag = flag_of(ALIASES[flag]) if flag in ALIASES else flag
            self._add_vllm_flag(flag)
        if flag in known:
            return flag
        candidates = [name for name in known if name.startswith(flag) and self._is_own(name)]
        for shortest, released in _RELEASED_ABBREVIATIONS.items():
            if flag.startswith(shortest) and released in candidates:
                return released
        return candidates[0] if len(candidates) == 1 and flag.startswith("--") else None

    def _is_own(self, flag: str) -> bool:
        return self._option_string_actions[flag].help != argparse.SUPPRESS

    def _add_vllm_flag(self, flag: str) -> None:
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        is_listed = name in VLLM_TABLE or name in NESTED
        if not is_listed or flag_of(name) in self._option_string_actions:
            return
        example = VLLM_TABLE[name].idle[0] if name in VLLM_TABLE else None
        how: dict[str, object] = {"type": any_argument}
        if isinstance(example, bool):
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(example, list):
            how["nargs"] = "+"
        self._add_hidden(flag_of(name), f"{VLLM_OPTIONS}.{name}", how)

    def _add_key_flag(self, flag: str, keys: str) -> None:
        """Add the likes of `--speculative-config.method`. With `+`, it takes a list as `a,b`."""
        whole = self._option_string_actions[flag]
        takes_json = whole.type in (json_argument, any_argument)
        if takes_json and flag + keys not in self._option_string_actions:
            read = (lambda text: text.split(",")) if keys.endswith("+") else any_argument
            self._add_hidden(flag + keys, whole.dest + keys.removesuffix("+"), {"type": read})

    def _add_hidden(self, flag: str, dest: str, how: dict[str, object]) -> None:
        hidden = argparse.SUPPRESS
        self.add_argument(flag, dest=dest, default=hidden, help=hidden, **how)  # type: ignore[arg-type]

    def _gather_keys(self, options: dict[str, object]) -> None:
        """Move each value that is named `a.b` into the dict `a`, over what was given whole."""
        for dest in sorted(name for name in options if "." in name):
            *path, last = dest.split(".")
            parent = options
            for key in path:
                if parent.get(key) is None:
                    parent[key] = {}
                if not isinstance(child := parent[key], dict):
                    self.error(f"{key} has no key {last}, since it is not a JSON object")
                parent = child
            parent[last] = options.pop(dest)

    def _words_of_file(self, path: str, line: Sequence[str]) -> list[str]:
        """The flags of a config file, less those that the line has too."""
        on_line = {word.partition("=")[0] for word in line}
        if not line[0].startswith("-"):
            on_line.add("--model")
        words: dict[str, list[str]] = {}
        for entry in read_config_file(path):
            flag = self._respell("--" + entry.name)
            if flag not in self._option_string_actions or flag in ("--config", "--help"):
                raise ConfigError(f"{entry.place}: there is no flag {quote(entry.name)}")
            if flag in words:
                raise ConfigError(f"{entry.place}: {flag} is given twice")
            words[flag] = self._words_of_entry(flag, entry)
        return [word for flag in words if flag not in on_line for word in words[flag]]

    def _words_of_entry(self, flag: str, entry: Entry) -> list[str]:
        action = self._option_string_actions[flag]
        if action.nargs == 0:
            if entry.switch is None:
                raise ConfigError(f"{entry.place}: {flag} is true or false, without quotes")
            if entry.switch:
                return [flag]
            has_opposite = isinstance(action, argparse.BooleanOptionalAction)
            return [other for other in action.option_strings if has_opposite and other != flag]
        if len(entry.values) == 1:
            return [f"{flag}={entry.values[0]}"]
        if action.nargs is None:
            raise ConfigError(f"{entry.place}: {flag} takes one value")
        return [flag, *entry.values]


def _value_of(flag: str, words: Iterable[str]) -> str | None:
    """The value of a flag that must be known before the line can be parsed."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument(flag, dest="values", action="append", nargs="?", default=[])
    values: list[str | None] = peek.parse_known_args(list(words))[0].values
    if len(values) > 1:
        raise ConfigError(f"{flag} is given twice")
    return values[0] if values else None
