"""From a prompt in any of its forms to token ids that the model can take."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import NamedTuple

from ..api.request import Chat
from ..errors import RequestError, quote, shorten
from ..model.hf.tokenizer import Tokenizer, without_panics
from .chat import ChatRenderer
from .detokenizer import Detokenizer
from .token_text import token_texts

_CHARACTERS_AT_ONCE = 2**14
_CHARACTERS_FOR_A_TOKEN = 4
"""In ordinary text."""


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
        ids = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise RequestError(f"{where} must hold token ids, not {quote(given)}", param)
        ids = list(ids)
        # Types and extremes, not each token in turn: prompts are long.
        for kind in set(map(type, ids)):
            if kind is bool or not issubclass(kind, Integral):
                raise RequestError(
                    f"{where} must hold integer token ids, not {kind.__name__}", param
                )
        for token_id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token_id < self.size:
                problem = f"has token id {quote(int(token_id))}"
                message = f"{where} {problem}, outside the vocabulary of {self.size}"
                raise RequestError(message, param)
        return list(map(int, ids))


class TokenizedPrompt(NamedTuple):
    """A prompt that has been checked."""

    text: str | None
    token_ids: list[int]
    is_continued: bool = True
    """Whether an answer goes on from it, and so keeps its first space. A chat's reply does not."""

    def echo(self, tokenizer: Tokenizer) -> str:
        """The prompt as it was given, or else as its tokens spell it."""
        return self._decoded(tokenizer).text() if self.text is None else self.text

    def text_offsets(self, tokenizer: Tokenizer) -> list[int]:
        """Where each token starts in `echo`."""
        if self.text is None:
            return self._decoded(tokenizer).offsets
        spans = tokenizer(self.text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        # Some tokenizers leave a token's first space out of its span.
        previous_ends = itertools.accumulate((end for _, end in spans), max, initial=0)
        starts = (min(start, end) for (start, _), end in zip(spans, previous_ends, strict=False))
        return list(itertools.accumulate(starts, max))

    def _decoded(self, tokenizer: Tokenizer) -> Detokenizer:
        detokenizer = Detokenizer(token_texts(tokenizer), skip_special=False)
        for token_id in self.token_ids:
            detokenizer.add(token_id)
        detokenizer.finish()
        return detokenizer


class PromptTokenizer:
    """Tokenises prompts, and refuses those that leave no room for an answer. Safe on any thread."""

    def __init__(self, max_model_len: int) -> None:
        self.chats = ChatRenderer()
        self._max_model_len = max_model_len

    def tokenize(self, prompt: object, vocabulary: Vocabulary) -> TokenizedPrompt:
        text: str | None
        if isinstance(prompt, Chat):
            tokenizer = vocabulary.require_tokenizer("chat")
            text = self.chats.render(prompt, tokenizer)
            given_ids: object = self._encode(text, tokenizer, add_special_tokens=False)
        else:
            text, given_ids = _text_and_ids(prompt)
            if text is not None and given_ids is None:
                tokenizer = vocabulary.require_tokenizer("a text prompt")
                given_ids = self._encode(text, tokenizer, add_special_tokens=True)
        if isinstance(given_ids, list):
            self._check_length(len(given_ids))  # before each id is looked at
        token_ids = vocabulary.check_ids("prompt", given_ids)
        self._check_length(len(token_ids))
        is_reply = isinstance(prompt, Chat) and not prompt.continues_final_message
        return TokenizedPrompt(text, token_ids, is_continued=not is_reply)

    def _encode(self, text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f"the lone surrogate {text[error.start]!r} at character {error.start}"
            raise RequestError(f"the prompt is not Unicode: it has {problem}", "prompt") from None
        if len(text) > _CHARACTERS_FOR_A_TOKEN * self._max_model_len + _CHARACTERS_AT_ONCE:
            self._check_start(text, tokenizer)
        return _token_ids_of(text, tokenizer, add_special_tokens=add_special_tokens)

    def _check_start(self, text: str, tokenizer: Tokenizer) -> None:
        """Refuse a text that is far too long, at about the cost of one that fits.

        A bound in characters would not do: one token may stand for hundreds of spaces.
        """
        num_tokens = 0
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            part = text[start : start + _CHARACTERS_AT_ONCE]
            num_tokens += len(_token_ids_of(part, tokenizer, add_special_tokens=False))
            if num_tokens > 2 * self._max_model_len:  # more than cutting it up could account for
                raise self._too_long(f"{len(text):,} characters")

    def _check_length(self, num_tokens: int) -> None:
        if not num_tokens:
            raise RequestError("the prompt is empty", "prompt")
        if num_tokens >= self._max_model_len:
            raise self._too_long(f"{num_tokens} tokens")

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"the prompt has {size}, which leaves no room for an answer within "
            f"max_model_len ({self._max_model_len}): shorten it, or raise max_model_len",
            "prompt",
        )


def _token_ids_of(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    encode: Callable[..., list[int]] = without_panics(tokenizer.encode)
    try:
        return encode(text, add_special_tokens=add_special_tokens, verbose=False)
    except Exception as error:  # `tokenizers` raises nothing narrower
        message = f"the tokenizer cannot encode the prompt: {shorten(str(error))}"
        raise RequestError(message, "prompt") from error


def _text_and_ids(prompt: object) -> tuple[str | None, object]:
    """A prompt's text and its token ids, not yet checked. Either may be None, but not both."""
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping):
        message = f"a prompt is text or {{'prompt_token_ids': [...]}}, not {quote(prompt)}"
        raise RequestError(message, "prompt")
    if unknown := [name for name in fields if name not in ("prompt", "prompt_token_ids")]:
        raise RequestError(f"prompt fields that are not supported: {quote(unknown)}", "prompt")
    text = fields.get("prompt")
    ids = fields.get("prompt_token_ids")
    if (text is None and ids is None) or not isinstance(text, str | None):
        raise RequestError("a prompt needs text under 'prompt', or 'prompt_token_ids'", "prompt")
    return text, ids
