"""The tokens that a request may use, and the checks that keep it to them."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import NamedTuple

from ..errors import RequestError, quote, shorten
from ..model.hf.tokenizer import Tokenizer, without_panics


class Vocabulary(NamedTuple):
    """The model's tokens, or those of a request's adapter."""

    size: int
    tokenizer: Tokenizer | None
    has_own_template: bool = False
    """Whether the tokenizer's chat template is not the model's."""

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


def token_ids_of(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    """Tokenise a text. Raises RequestError if the tokenizer fails on it."""
    encode: Callable[..., list[int]] = without_panics(tokenizer.encode)
    try:
        return encode(text, add_special_tokens=add_special_tokens, verbose=False)
    except Exception as error:  # `tokenizers` raises nothing narrower
        message = f"the tokenizer cannot encode the prompt: {shorten(str(error))}"
        raise RequestError(message, "prompt") from error
