"""One answer being generated."""

import hashlib
import random
from array import array
from collections.abc import Collection, Iterable

from ..request import SamplingParams
from ..step import Grammar, Mix, Sample, Score, TokenLogprobs


class Sequence:
    """A prompt and the tokens that follow it. Only the scheduler changes one."""

    def __init__(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        mix: Mix = (),
        *,
        max_length: int,
        eos_tokens: Collection[int] = (),
        seed: int = 0,
        grammar: Grammar | None = None,
    ) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.params = params
        self.mix = mix
        self.max_length = min(max_length, self.prompt_length + (params.max_tokens or max_length))
        self.eos_tokens = eos_tokens
        self._grammar = grammar
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

        self.pages = array("i")
        self.cached = 0
        """Tokens whose keys and values are in `pages`, or will be once launched steps have run."""
        self.reused: int | None = None
        """Prompt tokens that the prefix cache supplied at first admission."""
        self.unscored = 0 if params.prompt_logprobs is None else self.prompt_length - 1
        """Prompt tokens whose log-probabilities no plan has asked for yet."""
        self.in_flight = 0
        """The last of `tokens` that are placeholders for samples still on the device."""

        self._random = None if params.is_greedy else random.Random(seed % 2**64)
        self.adapted_from = _last_start(self.tokens, mix[0][0].invocation) if mix else 0
        """The position from which the adapters apply."""
        scaled = b"".join(adapter.key + scale.hex().encode() for adapter, scale in mix)
        self._identity = scaled and scaled + self.adapted_from.to_bytes(4)
        self._page_keys = [bytes(32)]

    @property
    def known(self) -> int:
        return len(self.tokens) - self.in_flight

    @property
    def must_wait(self) -> bool:
        """For the token in flight: it is the last, or a grammar has to see it."""
        return len(self.tokens) >= self.max_length or bool(self._grammar and self.in_flight)

    def page_key(self, index: int, page_size: int) -> bytes:
        """Identifies a full page's contents: its adapters, and every page up to it."""
        while len(self._page_keys) <= index + 1:
            start = (len(self._page_keys) - 1) * page_size
            contents = self._page_keys[-1] + self.tokens[start : start + page_size].tobytes()
            # Pages before an adapter's invocation are the base model's.
            contents += self._identity if start + page_size > self.adapted_from else b""
            self._page_keys.append(hashlib.sha256(contents).digest())
        return self._page_keys[index + 1]

    def start_sample(self, row: int, index: int) -> Sample:
        """Ask for the next token as a plan's sample `index`, and hold its place."""
        params, split = self.params, self.prompt_length
        sample = Sample(row, params, self._random.random() if self._random else 0.0)
        if len(self.tokens) - split < params.min_tokens:
            sample = sample._replace(banned=(*self.eos_tokens, *(params.stop_token_ids or ())))
        if params.has_penalties:
            sample = sample._replace(prompt=self.tokens[:split], output=self.tokens[split:])
        if self._grammar:
            sample = sample._replace(allowed=self._grammar.allowed())
        self.tokens.append(-1 - index)
        self.in_flight += 1
        return sample

    def start_score(self, origin: int) -> Score | None:
        """Ask for the prompt tokens that cached positions predict. Position p is row origin + p."""
        first = self.prompt_length - self.unscored
        targets = self.tokens[first : min(self.cached + 1, self.prompt_length)]
        if not targets:
            return None
        self.unscored -= len(targets)
        return Score(origin + first - 1, targets, self.params.prompt_logprobs or 0)

    def accept(self, token: int) -> tuple[str, int | str | None] | None:
        """Put a sample in its place. Returns the finish and stop reasons if it is the last."""
        self.tokens[self.known] = token
        self.in_flight -= 1
        if self._grammar and (fault := self._grammar.accept(token)):
            return "error", fault
        if token in self.eos_tokens and not self.params.ignore_eos:
            return "stop", None
        if token in (self.params.stop_token_ids or ()):
            return "stop", token
        return ("length", None) if self.known >= self.max_length else None


def _last_start(prompt: "array[int]", invocation: tuple[int, ...]) -> int:
    """0 without an invocation, and past every position if the prompt lacks it."""
    if not invocation:
        return 0
    wanted, starts = array("i", invocation), range(len(prompt) - len(invocation), -1, -1)
    return next((at for at in starts if prompt[at : at + len(wanted)] == wanted), 2**31 - 1)
