"""The settings of speculative decoding."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Self

from .errors import check_flag, check_integer, check_text

_LOOKUP: Final = ("prompt_lookup_min", "prompt_lookup_max")
_MODEL: Final = ("model", "revision")
_OWN_SETTINGS: Final = {"ngram": _LOOKUP, "draft_model": _MODEL, "eagle3": _MODEL}
_DEFAULT_LOOKUP: Final = 5
MAX_DRAFTS: Final = 32


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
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
            raise ValueError(f"speculative_config must be a dict, not {given!r}")
        # A draft is never split, so vLLM's setting is accepted at the value that says so.
        given = {n: v for n, v in given.items() if (n, v) != ("draft_tensor_parallel_size", 1)}
        try:
            if unknown := given.keys() - {field.name for field in dataclasses.fields(cls)}:
                raise ValueError(f"{', '.join(sorted(map(str, unknown)))}: not supported")
            if missing := [n for n in ("method", "num_speculative_tokens") if n not in given]:
                raise ValueError(f"it needs {' and '.join(missing)}")
            paths = {n: os.fspath(v) for n, v in given.items() if isinstance(v, os.PathLike)}
            return cls(**{**given, **paths})
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None

    @property
    def lookup_lengths(self) -> range:
        """As in vLLM, a bound that is left out equals the other."""
        low, high = self.prompt_lookup_min, self.prompt_lookup_max
        return range(low or high or _DEFAULT_LOOKUP, (high or low or _DEFAULT_LOOKUP) + 1)

    def __post_init__(self) -> None:
        if self.method not in tuple(_OWN_SETTINGS):
            methods = ", ".join(_OWN_SETTINGS)
            raise ValueError(f"method must be one of {methods}, not {self.method!r}")
        check_integer("num_speculative_tokens", self.num_speculative_tokens, 1, MAX_DRAFTS)
        check_flag("adaptive", self.adaptive)
        for name in (*_LOOKUP, *_MODEL):
            if (value := getattr(self, name)) is None:
                continue
            if name not in _OWN_SETTINGS[self.method]:
                raise ValueError(f"{name} has no meaning with the method {self.method!r}")
            if name in _LOOKUP:
                check_integer(name, value, 1)
            else:
                check_text(name, value)
        if self.method != "ngram" and self.model is None:
            raise ValueError(f"the method {self.method!r} needs a model")
        if not self.lookup_lengths:
            raise ValueError("prompt_lookup_min exceeds prompt_lookup_max")
