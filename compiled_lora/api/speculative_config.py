"""The settings of speculative decoding."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Self

from ..errors import ConfigError, quote
from ..utils.checks import Checker

_check = Checker(ConfigError)
_LOOKUP: Final = ("prompt_lookup_min", "prompt_lookup_max")
_MODEL: Final = ("model", "revision")
_OWN_SETTINGS: Final = {"ngram": _LOOKUP, "draft_model": _MODEL, "eagle3": _MODEL}
_DEFAULT_LOOKUP: Final = 5
MAX_DRAFTS: Final = 32


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """Who drafts and how far. docs/speculation.md gives the meaning of each field."""

    method: str
    num_speculative_tokens: int
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    adaptive: bool = True

    @classmethod
    def from_mapping(cls, given: object) -> Self:
        if not isinstance(given, Mapping):
            message = f"speculative_config must be a dict, not {quote(given)}"
            raise ConfigError(message, "speculative_config")
        try:
            if unknown := given.keys() - {field.name for field in dataclasses.fields(cls)}:
                raise ConfigError(f"{', '.join(sorted(map(str, unknown)))}: not supported")
            if missing := [n for n in ("method", "num_speculative_tokens") if n not in given]:
                raise ConfigError(f"it needs {' and '.join(missing)}")
            paths = {n: os.fspath(v) for n, v in given.items() if isinstance(v, os.PathLike)}
            return cls(**{**given, **paths})
        except ConfigError as error:
            raise ConfigError(f"speculative_config: {error}", "speculative_config") from None

    @property
    def lookup_lengths(self) -> range:
        """The n-gram lengths to look up. As in vLLM, a bound that is left out equals the other."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or _DEFAULT_LOOKUP
        longest = self.prompt_lookup_max or shortest
        return range(shortest, longest + 1)

    def __post_init__(self) -> None:
        if self.method not in tuple(_OWN_SETTINGS):
            methods = ", ".join(_OWN_SETTINGS)
            raise ConfigError(f"method must be one of {methods}, not {quote(self.method)}")
        _check.integer("num_speculative_tokens", self.num_speculative_tokens, 1, MAX_DRAFTS)
        _check.flag("adaptive", self.adaptive)
        for name in (*_LOOKUP, *_MODEL):
            if (value := getattr(self, name)) is None:
                continue
            if name not in _OWN_SETTINGS[self.method]:
                raise ConfigError(f"{name} has no meaning with the method {self.method!r}")
            if name in _LOOKUP:
                _check.integer(name, value, 1)
            else:
                _check.text(name, value)
        if self.method != "ngram" and self.model is None:
            raise ConfigError(f"the method {self.method!r} needs a model")
        if not self.lookup_lengths:
            raise ConfigError("prompt_lookup_min exceeds prompt_lookup_max")
