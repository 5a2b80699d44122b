"""One answer being generated."""

import hashlib
import itertools
import random
from array import array
from collections import deque
from collections.abc import Collection, Iterable
from collections.abc import Sequence as Items

from ..request import SamplingParams
from ..stats import Acceptance
from ..step import Draft, Grammar, Mix, Sample, Score, TokenLogprobs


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
        self.published = 0
        """Of its pages, how many the prefix cache has been offered."""
        self.reused: int | None = None
        """Prompt tokens that the prefix cache supplied at first admission."""
        self.unscored = 0 if params.prompt_logprobs is None else self.prompt_length - 1
        """Prompt tokens whose log-probabilities no plan has asked for yet."""
        self.trims = 0
        """Steps that have run less of its prompt than they could."""
        self.in_flight = 0
        """The last of `tokens` that are placeholders for samples still on the device."""

        self.drafts: list[int] = []
        """Guesses at the tokens after `known`, which the step being planned or run verifies."""
        self.proposer_cached = 0
        self.acceptance = Acceptance()
        self.kind = (b"".join(adapter.key for adapter, _ in mix), params.is_greedy)
        """Sequences of one kind are expected to accept drafts equally often."""
        self._masks: list[bytes] = []

        self._random = None if params.is_greedy else random.Random(seed % 2**64)
        self._uniforms: deque[float] = deque()
        """For the tokens after `known`. A position has the same one with drafts or without."""
        self.adapted_from = _last_start(self.tokens, mix[0][0].invocation) if mix else 0
        """The position from which the adapters apply."""
        scaled = b"".join(adapter.key + scale.hex().encode() for adapter, scale in mix)
        self._identity = scaled and scaled + self.adapted_from.to_bytes(4)
        self._page_keys = [bytes(32)]

    @property
    def known(self) -> int:
        return len(self.tokens) - self.in_flight

    @property
    def is_decoding(self) -> bool:
        """Whether it has only to run the token that it last generated, and that one is known."""
        return not self.in_flight and self.prompt_length < len(self.tokens) == self.cached + 1

    @property
    def must_wait(self) -> bool:
        """For the token in flight: it is the last, it settles drafts, or a grammar must see it."""
        is_undecided = self.in_flight and (self._grammar or self.drafts)
        return len(self.tokens) >= self.max_length or bool(is_undecided)

    def page_key(self, index: int, page_size: int) -> bytes:
        """Identifies a full page's contents: its adapters, and every page up to it."""
        while len(self._page_keys) <= index + 1:
            start = (len(self._page_keys) - 1) * page_size
            contents = self._page_keys[-1] + self.tokens[start : start + page_size].tobytes()
            # Pages before an adapter's invocation are the base model's.
            contents += self._identity if start + page_size > self.adapted_from else b""
            self._page_keys.append(hashlib.sha256(contents).digest())
        return self._page_keys[index + 1]

    def take_draft(self, draft: Draft) -> None:
        """Keep it up to the first token that could not be drawn."""
        size = (self.mix and self.mix[0][0].vocab_size) or 2**31
        self.drafts = list(itertools.takewhile(lambda token: token < size, draft.tokens))
        self.proposer_cached = draft.cached
        if self._grammar:
            self._masks = self._grammar.allowed(self.drafts)
            del self.drafts[len(self._masks) - 1 :]
        if not self.drafts:
            self.proposer_cached = min(draft.cached, self.known)

    def start_samples(self, row: int, index: int) -> list[Sample]:
        """Ask for the next token as a plan's sample `index`, and for the one after each draft."""
        masks, self._masks = self._masks or (self._grammar.allowed() if self._grammar else []), []
        samples = [self._sample(row, nth, masks) for nth in range(len(self.drafts) + 1)]
        self.tokens.append(-1 - index)
        self.in_flight += 1
        return samples

    def _sample(self, row: int, nth: int, masks: Items[bytes]) -> Sample:
        """As it would be, were the first `nth` drafts right."""
        params, split = self.params, self.prompt_length
        sample = Sample(row + nth, params)
        if self._random:
            if len(self._uniforms) == self.in_flight + nth:
                self._uniforms.append(self._random.random())
            sample = Sample(row + nth, params, self._uniforms[self.in_flight + nth])
        if len(self.tokens) + nth - split < params.min_tokens:
            sample = sample._replace(banned=(*self.eos_tokens, *(params.stop_token_ids or ())))
        if params.has_penalties:
            output = self.tokens[split:] + array("i", self.drafts[:nth])
            sample = sample._replace(prompt=self.tokens[:split], output=output)
        return sample._replace(allowed=masks[nth]) if masks else sample

    def accept_draft(self) -> None:
        """The newest token was drafted, so it is cached, and the step's next sample follows it."""
        self.cached += 1
        self.tokens.append(-1)
        self.in_flight += 1

    def end_draft(self, accepted: int) -> None:
        self.acceptance += Acceptance(1, len(self.drafts), accepted)
        self.proposer_cached = min(self.proposer_cached, self.cached)
        self.drafts = []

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
        if self._random:
            self._uniforms.popleft()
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
