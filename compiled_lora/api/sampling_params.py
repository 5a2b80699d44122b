"""How a request's tokens are drawn, and when its answer ends."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Final, cast

from ..errors import RequestError, quote
from ..utils.checks import Checker
from .structured_outputs import StructuredOutputsParams
from .unknown_fields import checking_unknown_fields

MAX_PATTERN_SIZE: Final = 4096
MAX_BAD_WORDS: Final = 4096
MAX_BAD_WORD_LENGTH: Final = 256

_check = Checker(RequestError)


@checking_unknown_fields
@dataclass(frozen=True)
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern, `min_count` times in a row."""

    max_pattern_size: int = 0
    """In tokens. 0 turns detection off."""
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        _check.integer("max_pattern_size", self.max_pattern_size, 0, MAX_PATTERN_SIZE)
        _check.integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        _check.integer("min_count", self.min_count, 2 if self.max_pattern_size else 0, 2**31)


@checking_unknown_fields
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
    include_stop_str_in_output: bool = False
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    repetition_detection: RepetitionDetectionParams | None = None

    def __post_init__(self) -> None:
        self._copy_collections()
        self._check_distribution()
        self._check_stopping()
        self._check_constraints()
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                _check.integer(name, getattr(self, name), -1)
        for name in (
            "ignore_eos",
            "detokenize",
            "skip_special_tokens",
            "include_stop_str_in_output",
        ):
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
        if self.allowed_token_ids is not None:
            allowed = _check.items("allowed_token_ids", self.allowed_token_ids, "a list of ids")
            self.allowed_token_ids = cast(list[int], allowed)
        self.bad_words = cast(list[str], _check.items("bad_words", self.bad_words, "a list"))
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

    def _check_constraints(self) -> None:
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        words = self.bad_words or ()
        _check.integer("bad_words (their number)", len(words), 0, MAX_BAD_WORDS)
        for index, word in enumerate(words):
            _check.text(f"bad_words[{index}]", word)
            _check.integer(f"bad_words[{index}]'s length", len(word), 1, MAX_BAD_WORD_LENGTH)
        for name, kind in (
            ("structured_outputs", StructuredOutputsParams),
            ("repetition_detection", RepetitionDetectionParams),
        ):
            if not isinstance(value := getattr(self, name), kind | None):
                raise RequestError(f"{name} must be {kind.__name__}, not {quote(value)}", name)
