"""Checks and tokenises requests, so that nothing invalid reaches a step."""

import dataclasses
import random

from ..adapters.manager import Lease
from ..api.request import PromptOptions, Request
from ..api.sampling_params import SamplingParams
from ..errors import RequestError, quote
from ..scheduler.sequence import Sequence
from .constraints import Constraints
from .prompts import PromptTokenizer, Vocabulary
from .request_state import RequestState


class InputProcessor:
    """Turns a client's request into one that the engine can run. Safe on any thread."""

    def __init__(
        self, vocabulary: Vocabulary, max_model_len: int, eos_token_ids: frozenset[int], seed: int
    ) -> None:
        self.vocabulary = vocabulary
        self.max_model_len = max_model_len
        self.prompts = PromptTokenizer(max_model_len)
        self._constraints = Constraints()
        self._eos_token_ids = eos_token_ids
        self._seeds = random.Random(seed)

    def process(self, request: Request, lease: Lease) -> RequestState:
        """Check a request whose adapters are held by this lease. Raises RequestError."""
        vocabulary = self.vocabulary_of(lease)
        params = _checked_copy(request.params, vocabulary)
        options = self._with_truncation_counted(request.options, params)
        prompt = self.prompts.tokenize(request.prompt, vocabulary, options)
        eos_token_ids = self._eos_token_ids_in(vocabulary)
        if prompt.reply:
            eos_token_ids |= prompt.reply.ending_ids
        grammars = self._constraints.for_answers(params, prompt.reply, vocabulary, eos_token_ids)
        seed = self._seeds.getrandbits(63) if params.seed is None else int(params.seed)
        unscored = params  # the first answer scores the prompt for all
        if params.n > 1:
            unscored = dataclasses.replace(params, prompt_logprobs=None)
        sequences = [
            Sequence(
                prompt.token_ids,
                unscored if index else params,
                lease.mix,
                max_model_len=self.max_model_len,
                eos_token_ids=eos_token_ids,
                seed=seed + index,
                grammar=grammar,
                priority=request.priority,
                cache_salt=prompt.cache_salt,
            )
            for index, grammar in enumerate(grammars)
        ]
        return RequestState(request, prompt, sequences, lease, vocabulary.tokenizer)

    def vocabulary_of(self, lease: Lease) -> Vocabulary:
        """The tokens of requests whose adapters this lease holds."""
        base = self.vocabulary.tokenizer
        size = lease.mix.vocab_size or self.vocabulary.size
        if lease.tokenizer is None or base is None:
            return Vocabulary(size, base)
        has_own_template = any(
            getattr(lease.tokenizer, name, None) != getattr(base, name, None)
            for name in ("chat_template", "response_template")
        )
        return Vocabulary(size, lease.tokenizer, has_own_template)

    def start_sandboxes(self) -> None:
        """Have them start now, so that the first chat or schema does not wait for that."""
        self.prompts.chats.sandbox.start()
        self._constraints.checker.sandbox.start()

    def close(self) -> None:
        self.prompts.chats.sandbox.close()
        self._constraints.close()

    def _eos_token_ids_in(self, vocabulary: Vocabulary) -> frozenset[int]:
        ids = {*self._eos_token_ids, getattr(vocabulary.tokenizer, "eos_token_id", None)}
        return frozenset(i for i in ids if i is not None and 0 <= i < vocabulary.size)

    def _with_truncation_counted(
        self, options: PromptOptions, params: SamplingParams
    ) -> PromptOptions:
        if options.truncate_prompt_tokens != -1:
            return options
        room = self.max_model_len - (params.max_tokens or 1)
        if room < 1:
            message = f"max_tokens leaves no room for a prompt in {self.max_model_len} tokens"
            raise RequestError(message, "truncate_prompt_tokens")
        return options._replace(truncate_prompt_tokens=room)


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
