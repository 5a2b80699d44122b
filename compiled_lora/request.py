"""What users send: how to sample, and which adapters to use."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

from .errors import check_flag, check_integer, check_number

Prompt: TypeAlias = str | Mapping[str, object]
"""Text, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""


class Chat(NamedTuple):
    """A prompt that is still a conversation, since its adapter may bring a template of its own."""

    messages: Any
    template: str | None
    options: Mapping[str, Any]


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
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        self.stop_token_ids = list(self.stop_token_ids or ())
        self.logit_bias = dict(self.logit_bias) if self.logit_bias else None
        self._check_distribution()
        self._check_stopping()
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), -1)
        for name in ("ignore_eos", "detokenize", "skip_special_tokens"):
            check_flag(name, getattr(self, name))

    def _check_distribution(self) -> None:
        check_integer("n", self.n, 1)
        check_number("temperature", self.temperature, 0)
        check_integer("top_k", self.top_k, -1)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise ValueError(f"{name} must be greater than 0")
        if self.seed is not None:
            check_integer("seed", self.seed)
        if self.n > 1 and self.is_greedy:
            raise ValueError(f"n must be 1 when temperature is 0, not {self.n}")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("a token id in logit_bias", token, 0)
            check_number(f"logit_bias[{token}]", bias)

    def _check_stopping(self) -> None:
        check_integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                raise ValueError(
                    f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
                )
        if not all(isinstance(text, str) and text for text in self.stop or ()):
            raise ValueError(f"stop must hold strings that are not empty, not {self.stop!r}")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        for token in self.stop_token_ids or ():
            check_integer("a token id in stop_token_ids", token, 0)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder or on the Hub.

    The id names the loaded weights: a known id is not read again unless `load_inplace` is set.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False

    def __post_init__(self) -> None:
        check_integer("lora_int_id", self.lora_int_id, 1)
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise ValueError(f"lora_path must be a folder or a Hub id, not {self.lora_path!r}")


@dataclass(frozen=True, init=False)
class LoRAMix:
    """Several adapters on one request: each one's delta is scaled, and the deltas are summed."""

    adapters: tuple[tuple[LoRARequest, float], ...]

    def __init__(self, adapters: Iterable[tuple[LoRARequest, float]]) -> None:
        parts = tuple(adapters)
        if not parts:
            raise ValueError("a LoRAMix needs at least one adapter")
        for part in parts:
            is_pair = isinstance(part, tuple | list) and len(part) == 2
            if not is_pair or not isinstance(part[0], LoRARequest):
                raise ValueError(f"a LoRAMix takes (LoRARequest, scale) pairs, not {part!r}")
            check_number(f"the scale of {part[0].lora_name!r}", part[1])
        object.__setattr__(self, "adapters", tuple((lora, float(scale)) for lora, scale in parts))


Adapters: TypeAlias = LoRARequest | LoRAMix | None


def scaled_requests(adapters: Adapters) -> tuple[tuple[LoRARequest, float], ...]:
    match adapters:
        case None:
            return ()
        case LoRARequest():
            return ((adapters, 1.0),)
        case LoRAMix():
            return adapters.adapters
    raise ValueError(f"lora_request must be a LoRARequest, a LoRAMix or None, not {adapters!r}")


class Request(NamedTuple):
    request_id: str
    prompt: Prompt | Chat
    params: SamplingParams
    adapters: Adapters
    json_schema: Mapping[str, Any] | None = None
