"""Holds an answer to a JSON schema, through llguidance."""

import weakref
from collections.abc import Collection, Iterable

import llguidance
import llguidance.hf

from ..api.request import JsonSchema
from ..errors import RequestError
from ..model.hf.tokenizer import Tokenizer

_converted: weakref.WeakKeyDictionary[Tokenizer, dict[tuple[int, ...], llguidance.LLTokenizer]]
_converted = weakref.WeakKeyDictionary()
"""llguidance's form of each tokenizer, which takes a second to build."""

_CANNOT = "the JSON schema cannot be enforced"


class JsonGrammar:
    """The state of one answer under a JSON schema: a `scheduler.sequence.Grammar`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @classmethod
    def compile(
        cls,
        schema: JsonSchema,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: Collection[int],
    ) -> "JsonGrammar":
        """The state at the start of an answer."""
        if not eos_token_ids:
            raise RequestError("a JSON schema needs a model with an end-of-sequence token")
        try:
            rules = llguidance.LLMatcher.grammar_from_json_schema(
                dict(schema),
                # With free whitespace, a model may fill its whole answer with it.
                defaults={
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                },
            )
            converted = _convert(tokenizer, max(vocab_size, len(tokenizer)), sorted(eos_token_ids))
        except ValueError as error:
            raise RequestError(f"{_CANNOT}: {error}") from error
        matcher = llguidance.LLMatcher(converted, rules, log_level=0)
        if matcher.is_error():
            raise RequestError(f"{_CANNOT}: {matcher.get_error()}")
        return cls(matcher)

    def copy(self) -> "JsonGrammar":
        return JsonGrammar(self._matcher.deep_copy())

    def bitmasks(self, draft_token_ids: Iterable[int] = ()) -> list[bytes]:
        masks = [self._matcher.compute_bitmask()]
        ahead = self._matcher.deep_copy() if draft_token_ids else self._matcher
        for token_id in draft_token_ids:
            if not ahead.try_consume_tokens([token_id]) or ahead.is_error():
                break
            masks.append(ahead.compute_bitmask())
        return masks

    def accept(self, token_id: int) -> str | None:
        if self._matcher.is_error() or not self._matcher.consume_token(token_id):
            return f"{_CANNOT}: {self._matcher.get_error()}"
        return None


def _convert(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]
) -> llguidance.LLTokenizer:
    forms = _converted.setdefault(tokenizer, {})
    key = (vocab_size, *eos_token_ids)
    if key not in forms:
        forms[key] = llguidance.hf.from_tokenizer(tokenizer, vocab_size, eos_token_ids)
    return forms[key]
