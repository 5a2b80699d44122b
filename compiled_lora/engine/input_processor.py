"""Checks and tokenises requests, so that nothing invalid reaches a step."""

import dataclasses
import functools
import random
from typing import TYPE_CHECKING

from ..adapters.manager import Lease
from ..api.request import JsonSchema, Request
from ..api.sampling_params import SamplingParams
from ..errors import RequestError, quote
from ..scheduler.sequence import Grammar, Sequence
from .prompts import PromptTokenizer, Vocabulary
from .request_state import RequestState

if TYPE_CHECKING:
    from ..sampling.json_schema import SchemaChecker


class InputProcessor:
    """Turns a client's request into one that the engine can run. Safe on any thread."""

    def __init__(
        self, vocabulary: Vocabulary, max_model_len: int, eos_token_ids: frozenset[int], seed: int
    ) -> None:
        self.vocabulary = vocabulary
        self.max_model_len = max_model_len
        self.prompts = PromptTokenizer(max_model_len)
        self._eos_token_ids = eos_token_ids
        self._seeds = random.Random(seed)

    def process(self, request: Request, lease: Lease) -> RequestState:
        """Check a request whose adapters are held by this lease. Raises RequestError."""
        vocabulary = Vocabulary(
            size=lease.mix.vocab_size or self.vocabulary.size,
            tokenizer=self.vocabulary.tokenizer if lease.tokenizer is None else lease.tokenizer,
        )
        prompt = self.prompts.tokenize(request.prompt, vocabulary)
        params = _checked_copy(request.params, vocabulary)
        eos_token_ids = self._eos_token_ids_in(vocabulary)
        grammars = self._grammars(request.json_schema, params, vocabulary, eos_token_ids)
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

    def start_sandboxes(self) -> None:
        """Have them start now, so that the first chat or schema does not wait for that."""
        self.prompts.chats.sandbox.start()
        self._schemas.sandbox.start()

    def close(self) -> None:
        self.prompts.chats.sandbox.close()
        if "_schemas" in vars(self):
            self._schemas.sandbox.close()

    @functools.cached_property
    def _schemas(self) -> "SchemaChecker":
        from ..sampling.json_schema import SchemaChecker  # llguidance comes with the `serve` extra

        return SchemaChecker()

    def _eos_token_ids_in(self, vocabulary: Vocabulary) -> frozenset[int]:
        ids = {*self._eos_token_ids, getattr(vocabulary.tokenizer, "eos_token_id", None)}
        return frozenset(i for i in ids if i is not None and 0 <= i < vocabulary.size)

    def _grammars(
        self,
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
        from ..sampling.grammar import JsonGrammar

        tokenizer = vocabulary.require_tokenizer("a JSON schema")
        rules = self._schemas.grammar_of(schema)
        grammar = JsonGrammar.compile(rules, tokenizer, vocabulary.size, eos_token_ids)
        return [grammar.copy() for _ in range(params.n)]


def _checked_copy(params: SamplingParams, vocabulary: Vocabulary) -> SamplingParams:
    """A copy that fits the vocabulary, and that later changes to the caller's do not reach."""
    if not isinstance(params, SamplingParams):
        message = f"sampling_params must be SamplingParams, not {quote(params)}"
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
            message = f"{name} is {quote(count)}, but the vocabulary has {vocabulary.size} tokens"
            raise RequestError(message, name)
    return params
