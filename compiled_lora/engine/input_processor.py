"""Checks and tokenises requests, so that nothing invalid reaches a step."""

import dataclasses
import random
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import NamedTuple

from ..adapters.manager import Lease
from ..api.request import Chat, JsonSchema, Prompt, Request
from ..api.sampling_params import SamplingParams
from ..errors import RequestError
from ..model.hf.tokenizer import Tokenizer
from ..scheduler.sequence import Grammar, Sequence
from .chat import render_chat
from .request_state import RequestState, TokenizedPrompt


class Vocabulary(NamedTuple):
    """The tokens that a request may use: the model's, or its adapter's."""

    size: int
    tokenizer: Tokenizer | None

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs the tokenizer, which skip_tokenizer_init left out")
        return self.tokenizer

    def check_ids(self, param: str, given: object) -> list[int]:
        """The token ids that a field holds, as plain integers."""
        where = "the prompt" if param == "prompt" else param
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise RequestError(f"{where} must hold token ids, not {given!r}", param)
        ids = given.tolist() if hasattr(given, "tolist") else list(given)
        # Types and extremes, not each token in turn: prompts are long.
        for kind in set(map(type, ids)):
            if kind is bool or not issubclass(kind, Integral):
                raise RequestError(
                    f"{where} must hold integer token ids, not {kind.__name__}", param
                )
        for token_id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token_id < self.size:
                message = f"{where} has token id {token_id}, outside the vocabulary of {self.size}"
                raise RequestError(message, param)
        return list(map(int, ids))


class InputProcessor:
    """Turns a client's request into one that the engine can run. Safe on any thread."""

    def __init__(
        self, vocabulary: Vocabulary, max_model_len: int, eos_token_ids: frozenset[int], seed: int
    ) -> None:
        self.vocabulary = vocabulary
        self.max_model_len = max_model_len
        self._eos_token_ids = eos_token_ids
        self._seeds = random.Random(seed)

    def process(self, request: Request, lease: Lease) -> RequestState:
        """Check a request whose adapters are held by this lease. Raises RequestError."""
        vocabulary = Vocabulary(
            size=lease.mix.vocab_size or self.vocabulary.size,
            tokenizer=self.vocabulary.tokenizer if lease.tokenizer is None else lease.tokenizer,
        )
        prompt = self.tokenize(request.prompt, vocabulary)
        params = _checked_copy(request.params, vocabulary)
        eos_token_ids = self._eos_token_ids_in(vocabulary)
        grammars = _grammars(request.json_schema, params, vocabulary, eos_token_ids)
        seed = self._seeds.getrandbits(63) if params.seed is None else int(params.seed)
        sequences = [
            Sequence(
                prompt.token_ids,
                # The first answer scores the prompt for all.
                dataclasses.replace(params, prompt_logprobs=None) if index else params,
                lease.mix,
                max_model_len=self.max_model_len,
                eos_token_ids=eos_token_ids,
                seed=seed + index,
                grammar=grammar,
            )
            for index, grammar in enumerate(grammars)
        ]
        return RequestState(request, prompt, sequences, lease, vocabulary.tokenizer)

    def tokenize(self, prompt: Prompt | Chat, vocabulary: Vocabulary) -> TokenizedPrompt:
        """A prompt's tokens, which leave room for an answer."""
        text, given_ids = _text_and_ids(prompt, vocabulary)
        token_ids = vocabulary.check_ids("prompt", given_ids)
        if not token_ids:
            raise RequestError("the prompt is empty", "prompt")
        if len(token_ids) >= self.max_model_len:
            raise RequestError(
                f"the prompt has {len(token_ids)} tokens, which leaves no room for an answer "
                f"within max_model_len ({self.max_model_len}): shorten it, or raise max_model_len",
                "prompt",
            )
        return TokenizedPrompt(text, token_ids)

    def _eos_token_ids_in(self, vocabulary: Vocabulary) -> frozenset[int]:
        ids = {*self._eos_token_ids, getattr(vocabulary.tokenizer, "eos_token_id", None)}
        return frozenset(i for i in ids if i is not None and 0 <= i < vocabulary.size)


def _text_and_ids(prompt: object, vocabulary: Vocabulary) -> tuple[str | None, object]:
    """A prompt's text, if it has one, and its token ids, not yet checked."""
    if isinstance(prompt, Chat):
        tokenizer = vocabulary.require_tokenizer("chat")
        rendered = render_chat(prompt, tokenizer)
        return rendered, tokenizer.encode(rendered, add_special_tokens=False)
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping):
        message = f"a prompt is text or {{'prompt_token_ids': [...]}}, not {prompt!r}"
        raise RequestError(message, "prompt")
    if unknown := fields.keys() - {"prompt", "prompt_token_ids"}:
        raise RequestError(f"prompt fields that are not supported: {sorted(unknown)}", "prompt")
    text = fields.get("prompt")
    ids = fields.get("prompt_token_ids")
    if ids is None and isinstance(text, str):
        return text, vocabulary.require_tokenizer("a text prompt").encode(text)
    if ids is None or not isinstance(text, str | None):
        raise RequestError("a prompt needs text under 'prompt', or 'prompt_token_ids'", "prompt")
    return text, ids


def _checked_copy(params: SamplingParams, vocabulary: Vocabulary) -> SamplingParams:
    """A copy that fits the vocabulary, and that later changes to the caller's do not reach."""
    if not isinstance(params, SamplingParams):
        message = f"sampling_params must be SamplingParams, not {params!r}"
        raise RequestError(message, "sampling_params")
    params = dataclasses.replace(params)
    vocabulary.check_ids("logit_bias", params.logit_bias or ())
    vocabulary.check_ids("stop_token_ids", params.stop_token_ids or ())
    if params.stop:
        vocabulary.require_tokenizer("a stop string")
    for name in ("logprobs", "prompt_logprobs"):
        count = getattr(params, name)
        if count == -1:
            setattr(params, name, vocabulary.size)
        elif count is not None and count > vocabulary.size:
            message = f"{name} is {count}, but the vocabulary has {vocabulary.size} tokens"
            raise RequestError(message, name)
    return params


def _grammars(
    schema: JsonSchema | None,
    params: SamplingParams,
    vocabulary: Vocabulary,
    eos_token_ids: frozenset[int],
) -> list[Grammar | None]:
    """A grammar, or None, for each of a request's answers."""
    if schema is None:
        return [None] * params.n
    if params.ignore_eos or params.min_tokens:
        raise RequestError("ignore_eos and min_tokens cannot hold with a JSON schema")
    from ..sampling.grammar import JsonGrammar  # llguidance comes with the `serve` extra

    tokenizer = vocabulary.require_tokenizer("a JSON schema")
    grammar = JsonGrammar.compile(schema, tokenizer, vocabulary.size, eos_token_ids)
    return [grammar.copy() for _ in range(params.n)]
