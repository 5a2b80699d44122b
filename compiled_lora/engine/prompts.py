"""From a prompt in any of its forms to token ids that the model can take."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

from ..api.request import Chat, PromptOptions
from ..errors import RequestError, quote
from ..images.processed import ProcessedImage, PromptImages
from ..model.hf.tokenizer import Tokenizer
from ..replies.recognition import ReplyFormat
from ..utils.checks import Checker
from .chat import ChatRenderer
from .detokenizer import Detokenizer
from .images import ImageReader, NoImages
from .token_text import token_texts
from .vocabulary import Vocabulary, token_ids_of

_Items = TypeVar("_Items", str, list[int])
_CHARACTERS_AT_ONCE = 2**14
_CHARACTERS_FOR_A_TOKEN = 4
"""In ordinary text."""
_TOKENS_NEAR_A_CUT = 256
"""Those that may come out differently where a text has been cut."""
_DEFAULTS = PromptOptions()


class TokenizedPrompt(NamedTuple):
    """A prompt that has been checked."""

    text: str | None
    token_ids: list[int]
    is_continued: bool = True
    """Whether an answer goes on from it, and so keeps its first space. A chat's reply does not."""
    reply: ReplyFormat | None = None
    cache_salt: str | None = None
    images: PromptImages | None = None

    def echo(self, tokenizer: Tokenizer) -> str:
        """The prompt as it was given, or else as its tokens spell it."""
        if self.text is None or self.images:
            return self._decoded(tokenizer).text()
        return self.text

    def text_offsets(self, tokenizer: Tokenizer) -> list[int]:
        """Where each token starts in `echo`."""
        if self.text is None or self.images:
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


class _GivenPrompt(NamedTuple):
    """A prompt's text and its token ids, not yet checked. Either may be None, but not both."""

    text: str | None
    token_ids: object = None
    cache_salt: str | None = None
    has_special_tokens: bool = False
    """Whether its text has them written out, as a chat's has."""
    reply: ReplyFormat | None = None
    image_sources: Sequence[object] = ()
    """One for each placeholder, in order."""

    @classmethod
    def of(cls, prompt: object) -> Self:
        if isinstance(prompt, str):
            return cls(prompt)
        if isinstance(prompt, list | tuple):
            return cls(None, list(prompt))
        if not isinstance(prompt, Mapping):
            message = f"a prompt is text or {{'prompt_token_ids': [...]}}, not {quote(prompt)}"
            raise RequestError(message, "prompt")
        names = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")
        if unknown := [name for name in prompt if name not in names]:
            raise RequestError(f"prompt fields that are not supported: {quote(unknown)}", "prompt")
        given = cls(prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt"))
        is_missing = given.text is None and given.token_ids is None
        if is_missing or not isinstance(given.text, str | None):
            message = "a prompt needs text under 'prompt', or 'prompt_token_ids'"
            raise RequestError(message, "prompt")
        if given.cache_salt is not None:
            Checker(RequestError).text("cache_salt", given.cache_salt)
        return given._replace(image_sources=_image_sources(prompt.get("multi_modal_data")))

    def encode(
        self, vocabulary: Vocabulary, options: PromptOptions, limit: int
    ) -> list[int] | None:
        """Its text's token ids, or None if they would be far more than the limit."""
        text = self.text or ""
        tokenizer = vocabulary.require_tokenizer("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f"the lone surrogate {text[error.start]!r} at character {error.start}"
            raise RequestError(f"the prompt is not Unicode: it has {problem}", "prompt") from None
        if len(text) > _CHARACTERS_FOR_A_TOKEN * limit + _CHARACTERS_AT_ONCE:
            if options.truncate_prompt_tokens and options.truncate_prompt_tokens <= limit:
                text = _enough_of(text, tokenizer, options)
            elif _is_far_too_long(text, tokenizer, limit):
                return None
        adds = options.add_special_tokens
        adds = not self.has_special_tokens if adds is None else adds
        return token_ids_of(text, tokenizer, add_special_tokens=adds)


class PromptTokenizer:
    """Tokenises prompts, and refuses those that leave no room for an answer. Safe on any thread."""

    def __init__(self, max_model_len: int, images: ImageReader | NoImages) -> None:
        self.images = images
        self.chats = ChatRenderer(images)
        self._max_model_len = max_model_len

    def tokenize(
        self,
        prompt: object,
        vocabulary: Vocabulary,
        options: PromptOptions = _DEFAULTS,
        *,
        is_answered: bool = True,
    ) -> TokenizedPrompt:
        """Read and check a prompt in any form. `truncate_prompt_tokens` must not be -1 here."""
        given = self._read(prompt, vocabulary)
        text = given.text
        cache_salt = options.cache_salt or given.cache_salt
        given, images = self._with_images(given, vocabulary, cache_salt, _param_of(prompt))
        ids = given.token_ids
        if ids is None:
            ids = given.encode(vocabulary, options, self._max_model_len)
        if ids is None:
            raise self._too_long(f"{len(given.text or ''):,} characters", is_answered)
        if isinstance(ids, list):
            kept = _truncated(ids, options)
            text = text if len(kept) == len(ids) else None
            ids = kept
            self._check_length(len(ids), is_answered)  # before each id is looked at
        token_ids = vocabulary.check_ids("prompt", ids)
        self._check_length(len(token_ids), is_answered)
        is_reply = isinstance(prompt, Chat) and not prompt.continues_final_message
        placed = None
        if images:
            placed = self.images.for_count(len(images), "prompt").place(images, token_ids)
        return TokenizedPrompt(text, token_ids, not is_reply, given.reply, cache_salt, placed)

    def encode(
        self, prompt: str | Chat, vocabulary: Vocabulary, options: PromptOptions, limit: int
    ) -> list[int]:
        """The token ids of a prompt that will not be run, and so may be empty or too long."""
        given = self._read(prompt, vocabulary)
        given, _ = self._with_images(given, vocabulary, options.cache_salt, _param_of(prompt))
        token_ids = given.encode(vocabulary, options, limit)
        if token_ids is None or len(token_ids) > limit:
            raise RequestError(f"a text may have {limit:,} tokens", "prompt")
        return token_ids

    def _read(self, prompt: object, vocabulary: Vocabulary) -> _GivenPrompt:
        if not isinstance(prompt, Chat):
            return _GivenPrompt.of(prompt)
        tokenizer = vocabulary.require_tokenizer("chat")
        chat = self.chats.render(prompt, tokenizer, has_own_template=vocabulary.has_own_template)
        # Some templates for images leave the first token to the processor, which then adds it.
        lacks_start = chat.images and not chat.text.startswith(tokenizer.bos_token or "")
        return _GivenPrompt(
            chat.text,
            has_special_tokens=not lacks_start,
            reply=chat.reply,
            image_sources=chat.images,
        )

    def _with_images(
        self, given: _GivenPrompt, vocabulary: Vocabulary, cache_salt: str | None, param: str
    ) -> tuple[_GivenPrompt, list[ProcessedImage]]:
        """A prompt with its images' tokens in the places of their placeholders, and the images."""
        if not given.image_sources:
            return given, []
        reader = self.images.for_count(len(given.image_sources), param)
        if given.token_ids is None:
            text = given.text or ""
            count = text.count(reader.processor.placeholder)
            reader.check_placeholders(count, len(given.image_sources), param)
            images = reader.read(given.image_sources, cache_salt, param)
            return given._replace(text=reader.expand_text(text, images)), images
        token_ids = vocabulary.check_ids("prompt", given.token_ids)
        images = reader.read(given.image_sources, cache_salt, param)
        return given._replace(token_ids=reader.expand_ids(token_ids, images)), images

    def _check_length(self, num_tokens: int, is_answered: bool) -> None:
        if not num_tokens:
            raise RequestError("the prompt is empty", "prompt")
        if num_tokens + is_answered > self._max_model_len:
            raise self._too_long(f"{num_tokens} tokens", is_answered)

    def _too_long(self, size: str, is_answered: bool) -> RequestError:
        problem = "leaves no room for an answer" if is_answered else "does not fit"
        return RequestError(
            f"the prompt has {size}, which {problem} within "
            f"max_model_len ({self._max_model_len}): shorten it, or raise max_model_len",
            "prompt",
        )


def _param_of(prompt: object) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _image_sources(data: object) -> list[object]:
    """The images in a prompt's `multi_modal_data`."""
    if not isinstance(data, Mapping | None):
        raise RequestError("multi_modal_data must be {'image': an image or a list}", "prompt")
    each = {
        kind: list(given) if isinstance(given, list | tuple) else [given]
        for kind, given in (data or {}).items()
        if given is not None
    }
    if others := [kind for kind, given in each.items() if given and kind != "image"]:
        message = f"multi_modal_data has {quote(others[0])}, and only 'image' is supported"
        raise RequestError(message, "prompt")
    return each.get("image", [])


def _is_far_too_long(text: str, tokenizer: Tokenizer, limit: int) -> bool:
    """Whether a text has far more tokens than the limit, at about the cost of one that fits.

    A bound in characters would not do: one token may stand for hundreds of spaces.
    """
    num_tokens = 0
    for start in range(0, len(text), _CHARACTERS_AT_ONCE):
        part = text[start : start + _CHARACTERS_AT_ONCE]
        num_tokens += len(token_ids_of(part, tokenizer, add_special_tokens=False))
        if num_tokens > 2 * limit:  # more than cutting it up could account for
            return True
    return False


def _truncated(items: _Items, options: PromptOptions) -> _Items:
    if (count := options.truncate_prompt_tokens) is None:
        return items
    return items[:count] if options.truncation_side == "right" else items[-count:]


def _enough_of(text: str, tokenizer: Tokenizer, options: PromptOptions) -> str:
    """As much of a long text as decides the tokens that truncation will keep."""
    wanted = (options.truncate_prompt_tokens or 0) + _TOKENS_NEAR_A_CUT
    num_characters = _CHARACTERS_FOR_A_TOKEN * wanted
    while num_characters < len(text):
        part = _truncated(text, options._replace(truncate_prompt_tokens=num_characters))
        if len(token_ids_of(part, tokenizer, add_special_tokens=False)) >= wanted:
            return part
        num_characters *= 2
    return text
