"""How a request's tokens are drawn, and when its answer ends."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeVar, cast

from ..errors import RequestError, quote
from ..utils.checks import Checker

_check = Checker(RequestError)
_T = TypeVar("_T")


def _refusing_unknown_fields(cls: type[_T]) -> type[_T]:
    """Make a dataclass name an unknown field in a RequestError, and keep its signature."""
    initialize = cls.__init__
    known = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @functools.wraps(initialize)
    def checked(self: _T, *arguments: object, **fields: object) -> None:
        if unknown := sorted(fields.keys() - known):
            message = f"sampling fields that are not supported: {', '.join(unknown)}"
            raise RequestError(message, unknown[0])
        initialize(self, *arguments, **fields)

    cls.__init__ = checked  # type: ignore[assignment]
    return cls


@_refusing_unknown_fields
@dataclass
class SamplingParams:
    """How to generate. Names, defaults and meanings are vLLM's; docs/api.md lists them."""

    n: int = 1
    _: KW_ONLY
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self._copy_collections()
        self._check_distribution()
        self._check_stopping()
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                _check.integer(name, getattr(self, name), -1)
        for name in ("ignore_eos", "detokenize", "skip_special_tokens"):
            _check.flag(name, getattr(self, name))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def _copy_collections(self) -> None:
        """Make them plain lists and dicts. Their items are checked after this."""
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = cast(list[str], _check.items("stop", stop, "text, or a list of texts"))
        token_ids = _check.items("stop_token_ids", self.stop_token_ids, "a list of token ids")
        self.stop_token_ids = cast(list[int], token_ids)
        try:
            self.logit_bias = None if self.logit_bias is None else dict(self.logit_bias) or None
        except (TypeError, ValueError):
            message = f"logit_bias must map token ids to biases, not {quote(self.logit_bias)}"
            raise RequestError(message, "logit_bias") from None

    def _check_distribution(self) -> None:
        _check.integer("n", self.n, 1)
        _check.number("temperature", self.temperature, 0)
        _check.integer("top_k", self.top_k, -1)
        _check.number("top_p", self.top_p, 0, 1)
        _check.number("min_p", self.min_p, 0, 1)
        _check.number("presence_penalty", self.presence_penalty, -2, 2)
        _check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        _check.number("repetition_penalty", self.repetition_penalty, 0)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise RequestError(f"{name} must be greater than 0", name)
        if self.seed is not None:
            _check.integer("seed", self.seed)
        if self.seed == -1:  # as vLLM's and llama.cpp's clients say "none"
            self.seed = None
        if self.n > 1 and self.is_greedy:
            raise RequestError(f"n must be 1 when temperature is 0, not {self.n}", "n")
        for token, bias in (self.logit_bias or {}).items():
            _check.integer("logit_bias token id", token, 0)
            _check.number(f"logit_bias[{token}]", bias)

    def _check_stopping(self) -> None:
        _check.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            _check.integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                message = f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
                raise RequestError(message, "min_tokens")
        if not all(isinstance(text, str) and text for text in self.stop or ()):
            message = f"stop must hold strings that are not empty, not {quote(self.stop)}"
            raise RequestError(message, "stop")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        for index, token in enumerate(self.stop_token_ids or ()):
            _check.integer(f"stop_token_ids[{index}]", token, 0)
