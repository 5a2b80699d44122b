"""What each token of a vocabulary adds to a text, down to parts of characters."""

import re
import weakref
from collections.abc import Callable
from typing import NamedTuple

from ..errors import RequestError, shorten
from ..model.hf.tokenizer import Tokenizer, without_panics

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}
"""The alphabet of byte-level vocabularies."""


class TokenText(NamedTuple):
    """One token, as its tokenizer decodes it."""

    data: bytes
    """What it adds in the middle of a text."""
    alone: str
    """What it decodes to by itself. At the start of a text, some decoders drop a space."""
    is_special: bool = False
    is_partial: bool = False
    """Whether its bytes are not whole characters."""
    is_fallback: bool = False
    """Whether it is one of SentencePiece's tokens for single bytes, such as <0x0A>."""


class TokenTexts(dict[int, TokenText | None]):
    """By token id, each worked out on first use. None is for an id that the tokenizer lacks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._decode: Callable[..., str] = without_panics(self._backend.decode)

    def __missing__(self, token_id: int) -> TokenText | None:
        name = self._backend.id_to_token(token_id)
        found = self[token_id] = None if name is None else self._describe(token_id, name)
        return found

    def decode(self, *token_ids: int, skip_special: bool = False) -> str:
        try:
            return self._decode(token_ids, skip_special_tokens=skip_special)
        except Exception as error:  # `tokenizers` raises nothing narrower
            message = (
                f"the tokenizer cannot decode the ids {list(token_ids)}: {shorten(str(error))}"
            )
            raise RequestError(message) from error

    def _describe(self, token_id: int, name: str) -> TokenText:
        alone = self.decode(token_id)
        is_special = alone != self.decode(token_id, skip_special=True)
        is_partial = "\ufffd" in alone
        if alone != name and (byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name)):
            data = bytes.fromhex(byte[1])
            return TokenText(data, alone, is_special, is_partial, is_fallback=True)
        if is_partial and {*name} <= _BYTES.keys():
            data = bytes(map(_BYTES.__getitem__, name))
            return TokenText(data, alone, is_special, is_partial)
        return TokenText(self.decode(token_id, token_id)[len(alone) :].encode(), alone, is_special)


_by_tokenizer: weakref.WeakKeyDictionary[Tokenizer, TokenTexts] = weakref.WeakKeyDictionary()


def token_texts(tokenizer: Tokenizer) -> TokenTexts:
    """The one table that all of a tokenizer's requests share."""
    return _by_tokenizer.setdefault(tokenizer, TokenTexts(tokenizer))
