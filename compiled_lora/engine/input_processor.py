"""Checks and tokenises requests, so that nothing invalid reaches a step."""

import dataclasses
import random

from ..adapters.accounts import Lease
from ..api.lora_request import quote_names
from ..api.pooling_params import PoolingParams
from ..api.request import Chat, PromptOptions, Request
from ..api.sampling_params import SamplingParams
from ..errors import RequestError, quote
from ..scheduler.pooling import PoolingSequence
from ..scheduler.sequence import Sequence
from .constraints import Constraints
from .images import ImageReader, NoImages
from .pooling_state import PoolingState
from .prompts import PromptTokenizer
from .request_state import RequestState
from .vocabulary import Vocabulary

_ABILITIES = {
    "generate": "has no head to classify with: that takes a SEQ_CLS adapter",
    "classify": "is a SEQ_CLS adapter: use classify (/classify)",
    "embed": "is a FEATURE_EXTRACTION adapter: use embed (/v1/embeddings)",
}
"""By an adapter's task: what to say when it is asked for one that it cannot do."""


class InputProcessor:
    """Turns a client's request into one that the engine can run. Safe on any thread."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        max_model_len: int,
        eos_token_ids: frozenset[int],
        seed: int,
        pad_token_id: int | None,
        images: ImageReader | NoImages,
    ) -> None:
        self.vocabulary = vocabulary
        self.max_model_len = max_model_len
        self.prompts = PromptTokenizer(max_model_len, images)
        self._constraints = Constraints()
        self._eos_token_ids = eos_token_ids
        self._pad_token_id = pad_token_id
        self._seeds = random.Random(seed)

    def process(self, request: Request, lease: Lease) -> RequestState:
        """Check a request whose adapters are held by this lease. Raises RequestError."""
        if isinstance(request.params, PoolingParams):
            return self._process_pooling(request, request.params, lease)
        _check_task(request, "generate", lease)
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
                images=prompt.images,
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

    def _process_pooling(
        self, request: Request, params: PoolingParams, lease: Lease
    ) -> PoolingState:
        _check_task(request, params.task, lease)
        given = request.prompt
        if isinstance(given, Chat):  # which is judged as it stands, and gets no reply
            variables = {"add_generation_prompt": False, **given.template_kwargs}
            given = given._replace(template_kwargs=variables, reply=None)
        # The start is kept by default, as when such adapters are trained.
        options = request.options._replace(
            truncation_side=request.options.truncation_side or "right"
        )
        if options.truncate_prompt_tokens == -1:
            options = options._replace(truncate_prompt_tokens=self.max_model_len)
        prompt = self.prompts.tokenize(given, self.vocabulary_of(lease), options, is_answered=False)
        token_ids = prompt.token_ids
        if params.task == "classify":
            token_ids = _without_trailing(self._pad_token_id, token_ids)
        sequence = PoolingSequence(
            token_ids,
            params,
            lease.mix,
            priority=request.priority,
            cache_salt=prompt.cache_salt,
            images=prompt.images,
        )
        return PoolingState(request, prompt, sequence, lease)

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


def _check_task(request: Request, task: str, lease: Lease) -> None:
    """Refuse what the adapters were not trained for. A model that generates can embed too."""
    own = lease.mix.task
    if task != own and (task, own) != ("embed", "generate"):
        names = quote_names(request.lora_request) or "the base model"
        message = f"{names} cannot {task}, since it {_ABILITIES[own]}"
        raise RequestError(message, "lora_request")


def _without_trailing(pad_token_id: int | None, token_ids: list[int]) -> list[int]:
    """transformers' classifiers read the last token that is not padding, or else the first."""
    length = len(token_ids)
    while length > 1 and token_ids[length - 1] == pad_token_id:
        length -= 1
    return token_ids[:length]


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
