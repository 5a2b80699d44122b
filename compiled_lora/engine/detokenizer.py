"""Turns an answer's tokens into text as they arrive, and watches for stop strings."""

import re
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from ..api.sampling_params import SamplingParams
from ..model.hf.tokenizer import Tokenizer

_CONTEXT = 8
"""Prompt tokens that decide how the first new one is spaced."""
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}
"""The alphabet of byte-level vocabularies."""


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds in the middle of a text. At the start, some decoders drop its space."""
    backend = tokenizer.backend_tokenizer
    once, twice = (backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    if "\ufffd" in once:
        name = backend.id_to_token(token) or ""
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback[1])
        if {*name} <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, name))
    return str(twice[len(once) :]).encode()


class Detokenizer:
    """Builds one answer's text, a token at a time."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._skip_special = params.skip_special_tokens
        self._stops = list(params.stop or ())
        context = list(prompt[-_CONTEXT:])
        # The stream would repeat a context that ends inside a character.
        if self._tokenizer.decode(context, self._skip_special).endswith("\ufffd"):
            context = []
        self._stream = DecodeStream(context, self._skip_special)
        self._text = ""
        self._undecoded: list[int] = []
        self._finished = False

    @property
    def text(self) -> str:
        """The text so far, which only grows: what may be a stop string's start is held back."""
        held = 0 if self._finished else max(map(len, self._stops), default=1) - 1
        return self._text[: max(len(self._text) - held, 0)]

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Take a token in. Returns the stop string that it completes, having cut the text there."""
        piece = self._stream.step(self._tokenizer, token)
        if piece is None:
            self._undecoded.append(token)
            return None
        self._undecoded.clear()
        old = len(self._text)
        self._text += piece
        if not may_stop or not self._stops:
            return None
        found = [(self._text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops]
        start, stop = min(((at, stop) for at, stop in found if at >= 0), default=(None, None))
        self._text = self._text[:start]
        return stop

    def finish(self) -> None:
        """Release what was held back, the start of a character included."""
        self._text += self._tokenizer.decode(self._undecoded, self._skip_special)
        self._undecoded.clear()
        self._finished = True
