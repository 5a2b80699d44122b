"""Holds an answer to a JSON schema, through llguidance."""

import threading
import time
import weakref
from collections.abc import Collection, Iterable
from typing import Final

import llguidance
import llguidance.hf

from ..errors import RequestError
from ..model.hf.tokenizer import Tokenizer
from .json_schema import explain, new_matcher

MAX_SECONDS_AT_ONCE: Final = 1.0
MAX_SECONDS_FOR_A_MASK: Final = 0.02
"""Masks are computed between steps, so an answer whose masks cost more on average is ended."""

_converted: weakref.WeakKeyDictionary[Tokenizer, dict[tuple[int, ...], llguidance.LLTokenizer]]
_converted = weakref.WeakKeyDictionary()
"""llguidance's form of each tokenizer, which takes a second to build."""
_converting = threading.Lock()


class JsonGrammar:
    """The state of one answer under a JSON schema: a `scheduler.sequence.Grammar`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._seconds_left = MAX_SECONDS_AT_ONCE

    @classmethod
    def compile(
        cls, grammar: str, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]
    ) -> "JsonGrammar":
        """The state at the start of an answer. `grammar` must come from a `SchemaChecker`."""
        if not eos_token_ids:
            raise RequestError("a JSON schema needs a model with an end-of-sequence token")
        try:
            converted = _convert(tokenizer, max(vocab_size, len(tokenizer)), sorted(eos_token_ids))
        except ValueError as error:
            raise RequestError(explain(str(error)), "response_format") from error
        matcher = new_matcher(converted, grammar)
        matcher.compute_bitmask()  # the first is the slowest, and no step waits for it here
        if matcher.is_error():
            raise RequestError(explain(matcher.get_error()), "response_format")
        return cls(matcher)

    def copy(self) -> "JsonGrammar":
        return JsonGrammar(self._matcher.deep_copy())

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
            return explain(self._matcher.get_error())
        if self._seconds_left < 0:
            return explain(f"it takes more than its limit of {MAX_SECONDS_FOR_A_MASK} s a token")
        return None

    def _compute_bitmask(self, matcher: llguidance.LLMatcher) -> bytes:
        start = time.thread_time()
        bitmask = matcher.compute_bitmask()
        saved = MAX_SECONDS_FOR_A_MASK - (time.thread_time() - start)
        self._seconds_left = min(self._seconds_left + saved, MAX_SECONDS_AT_ONCE)
        return bitmask


def _convert(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]
) -> llguidance.LLTokenizer:
    forms = _converted.setdefault(tokenizer, {})
    key = (vocab_size, *eos_token_ids)
    if key not in forms:
        with _converting:
            if key not in forms:  # another thread may have built it meanwhile
                forms[key] = llguidance.hf.from_tokenizer(tokenizer, vocab_size, eos_token_ids)
    return forms[key]
