"""Holds an answer to a grammar, through llguidance."""

import threading
import time
import weakref
from collections.abc import Collection, Iterable
from typing import Final

import llguidance
import llguidance.hf

from ..errors import RequestError, shorten
from ..model.hf.tokenizer import Tokenizer
from .grammar_check import Subject, new_matcher

MAX_SECONDS_AT_ONCE: Final = 1.0
MAX_SECONDS_FOR_A_MASK: Final = 0.02
"""Masks are computed between steps, so an answer whose masks cost more on average is ended."""

_converted: weakref.WeakKeyDictionary[Tokenizer, dict[tuple[int, ...], llguidance.LLTokenizer]]
_converted = weakref.WeakKeyDictionary()
"""llguidance's form of each tokenizer, which takes a second to build."""
_converting = threading.Lock()


class GrammarMatcher:
    """The state of one answer under a grammar: a `scheduler.sequence.Grammar`."""

    def __init__(self, matcher: llguidance.LLMatcher, subject: Subject) -> None:
        self._matcher = matcher
        self._subject = subject
        self._seconds_left = MAX_SECONDS_AT_ONCE

    @classmethod
    def compile(
        cls, grammar: str, tokenizer: llguidance.LLTokenizer, subject: Subject
    ) -> "GrammarMatcher":
        """The state at the start of an answer. A `GrammarChecker` must have tried the grammar."""
        matcher = new_matcher(tokenizer, grammar)
        matcher.compute_bitmask()  # the first is the slowest, and no step waits for it here
        if matcher.is_error():
            raise subject.refusal(matcher.get_error())
        return cls(matcher, subject)

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._subject)

    def bitmasks(self, draft_token_ids: Iterable[int] = ()) -> list[bytes]:
        masks = [self._compute_bitmask(self._matcher)]
        ahead = self._matcher.deep_copy() if draft_token_ids else self._matcher
        for token_id in draft_token_ids:
            if not ahead.try_consume_tokens([token_id]) or ahead.is_error():
                break
            masks.append(self._compute_bitmask(ahead))
        return masks

    def accept(self, token_id: int) -> str | None:
        if self._matcher.is_error() or not self._matcher.consume_token(token_id):
            return self._subject.explain(self._matcher.get_error())
        if self._seconds_left < 0:
            reason = f"it takes more than its limit of {MAX_SECONDS_FOR_A_MASK} s a token"
            return self._subject.explain(reason)
        return None

    def _compute_bitmask(self, matcher: llguidance.LLMatcher) -> bytes:
        start = time.thread_time()
        bitmask = matcher.compute_bitmask()
        saved = MAX_SECONDS_FOR_A_MASK - (time.thread_time() - start)
        self._seconds_left = min(self._seconds_left + saved, MAX_SECONDS_AT_ONCE)
        return bitmask


def convert_tokenizer(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]
) -> llguidance.LLTokenizer:
    """A tokenizer as llguidance takes it. Raises RequestError."""
    if not eos_token_ids:
        raise RequestError("a grammar needs a model with an end-of-sequence token")
    size = max(vocab_size, len(tokenizer))
    endings = sorted(eos_token_ids)
    forms = _converted.setdefault(tokenizer, {})
    key = (size, *endings)
    if key not in forms:
        with _converting:
            if key not in forms:  # another thread may have built it meanwhile
                try:
                    forms[key] = llguidance.hf.from_tokenizer(tokenizer, size, endings)
                except ValueError as error:
                    message = f"a grammar cannot be used with this tokenizer: {shorten(str(error))}"
                    raise RequestError(message) from error
    return forms[key]
