"""Turns an answer's tokens into text as they arrive, at a constant cost for each.

The text is what the tokenizer gives for all the tokens at once, whatever they are. Bytes that are
no character become U+FFFD. With byte fallback, so does every other byte of their run.
"""

import bisect
import codecs
import io
from collections.abc import Collection, Sequence

from .stop_strings import StopMatch, StopStrings
from .token_text import TokenText, TokenTexts

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def last_shown_token(
    texts: TokenTexts, token_ids: Sequence[int], *, skip_special: bool
) -> int | None:
    """The last of these tokens that is in their text. It decides how the next one is spaced."""
    shown = (t for t in reversed(token_ids) if _is_shown(texts[t], skip_special=skip_special))
    return next(shown, None)


def _is_shown(token: TokenText | None, *, skip_special: bool) -> bool:
    return token is not None and not (skip_special and token.is_special)


class _ByteRun:
    """Consecutive byte-fallback tokens, whose text is not certain until the last has come."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.is_byte: list[bool] = []
        """For each token since the run began. A token that is left out does not end it."""
        self.is_valid = True
        self.decoder = _Utf8Decoder("strict")


class Detokenizer:
    """Builds one answer's text. What a later token could still change or cut is held back."""

    def __init__(
        self,
        texts: TokenTexts,
        *,
        skip_special: bool,
        stops: Sequence[str] = (),
        previous_token_id: int | None = None,
        keeps_stop: bool = False,
        marker_ids: Collection[int] = (),
    ) -> None:
        """The text continues that of `previous_token_id`, if there is one.

        `marker_ids` are special tokens that are shown all the same, for a reply's parser.
        """
        self.offsets: list[int] = []
        """For each token, where the character starts that its first byte belongs to."""
        self._texts = texts
        self._skip_special = skip_special
        self._keeps_stop = keeps_stop
        self._marker_ids = marker_ids
        self._stops = StopStrings(stops) if stops else None
        self._previous_token_id = previous_token_id
        self._buffer = io.StringIO()  # appending to a string would copy it
        self._length = 0
        self._decoder = _Utf8Decoder("replace")
        self._run: _ByteRun | None = None
        self._match: StopMatch | None = None
        self._is_finished = False

    @property
    def num_final_characters(self) -> int:
        """The length of the text that no later token can change. It only grows."""
        length = self._run.start if self._run and self._run.is_valid else self._length
        if self._stops and not self._is_finished and self._stops.held_from is not None:
            return min(length, self._stops.held_from)
        return length

    @property
    def num_final_offsets(self) -> int:
        """How many of `offsets` no later token can change."""
        if self._is_finished:
            return len(self.offsets)
        count = bisect.bisect_right(self.offsets, self.num_final_characters)
        if self._run and self._run.is_valid:
            return min(count, len(self.offsets) - len(self._run.is_byte))
        return count

    def text(self, start: int = 0) -> str:
        """The final characters, from this one on."""
        self._buffer.seek(start)
        return self._buffer.read(self.num_final_characters - start)

    def add(self, token_id: int, *, may_stop: bool = True) -> str | None:
        """Take a token in. If it completes a stop string, the text ends there: returns it."""
        self._match = None
        token = self._texts[token_id]
        skip_special = self._skip_special and token_id not in self._marker_ids
        if token is None or not _is_shown(token, skip_special=skip_special):
            self._add_left_out(token)
        else:
            self._add_shown(token_id, token)
            self._previous_token_id = token_id
        return self._cut() if may_stop else None

    def skip(self) -> None:
        """Take in a token that is no part of the text."""
        self._add_left_out(None)

    def finish(self) -> None:
        """Release what was held back, the start of a character included."""
        if not self._is_finished:
            self._end_characters()
            self._is_finished = True

    def _add_shown(self, token_id: int, token: TokenText) -> None:
        if token.is_fallback:
            self._add_fallback_byte(token)
        elif token.is_partial:
            if token.data[0] >> 6 != 0b10:  # it continues no character
                self._end_characters()
            self.offsets.append(self._length)
            self._write(self._decoder.decode(token.data))
        else:
            self._end_characters()
            self.offsets.append(self._length)
            self._write(self._text_after_previous(token_id, token))

    def _text_after_previous(self, token_id: int, token: TokenText) -> str:
        previous_id = self._previous_token_id
        if previous_id is None or (previous := self._texts[previous_id]) is None:
            return token.alone
        return self._texts.decode(previous_id, token_id)[len(previous.alone) :]

    def _add_fallback_byte(self, token: TokenText) -> None:
        run = self._run = self._run or _ByteRun(self._length)
        run.is_byte.append(True)
        self.offsets.append(self._length)
        if not run.is_valid:
            self._write("\ufffd")
        elif self._previous_token_id is None and not token.is_partial:
            self._write(token.alone)
        else:
            try:
                self._write(run.decoder.decode(token.data))
            except UnicodeDecodeError:
                self._invalidate(run)

    def _add_left_out(self, token: TokenText | None) -> None:
        # Only a stop string that has all of a special token sees it, or "<" would match every one.
        if token and self._stops and self._stops.mentions(token.alone):
            self._end_characters()
            self._watch(token.alone, [self._length] * len(token.alone))
        self.offsets.append(self._length)
        if self._run:
            self._run.is_byte.append(False)

    def _end_characters(self) -> None:
        """No further byte belongs with those so far."""
        if self._run:
            if self._run.is_valid and self._run.decoder.buffer:
                self._invalidate(self._run)
            self._run = None
        if self._decoder.buffer:
            self._write(self._decoder.decode(b"", final=True))

    def _invalidate(self, run: _ByteRun) -> None:
        """Write a run again, with U+FFFD for each byte."""
        run.is_valid = False
        self._length = run.start
        if self._stops:
            self._stops.rewind(run.start)
        for index, is_byte in enumerate(run.is_byte, len(self.offsets) - len(run.is_byte)):
            self.offsets[index] = self._length
            self._write("\ufffd" * is_byte)

    def _write(self, text: str) -> None:
        start = self._buffer.seek(self._length)
        self._length += self._buffer.write(text)
        self._watch(text, range(start, self._length))

    def _watch(self, text: str, offsets: Sequence[int]) -> None:
        if self._stops:
            match = self._stops.feed(text, offsets)
            self._match = self._match or match

    def _cut(self) -> str | None:
        if self._match is None:
            return None
        start, stop = self._match
        self._length = min(start + len(stop), self._length) if self._keeps_stop else start
        self.offsets = [min(offset, self._length) for offset in self.offsets]
        self._run = None
        self._is_finished = True
        return stop
