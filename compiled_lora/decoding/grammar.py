"""Holds an answer to a JSON schema, through llguidance."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance
import llguidance.hf

_tables: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()
"""llguidance's form of each tokenizer, which takes a second to build."""


class JsonGrammar:
    """A `step.Grammar`, in the state of one answer."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    @classmethod
    def for_answers(
        cls,
        count: int,
        schema: Mapping[str, Any],
        tokenizer: Any,
        vocab_size: int,
        eos: Collection[int],
    ) -> list["JsonGrammar"]:
        if not eos:
            raise ValueError("a JSON schema needs a model with an end-of-sequence token")
        tables = _tables.setdefault(tokenizer, {})
        size, ends = max(vocab_size, len(tokenizer)), sorted(eos)
        if (key := (size, *ends)) not in tables:
            tables[key] = llguidance.hf.from_tokenizer(tokenizer, size, ends)
        # With free whitespace, a model may fill its whole answer with it.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        rules = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), defaults=spacing)
        matcher = llguidance.LLMatcher(tables[key], rules, log_level=0)
        if matcher.is_error():
            raise ValueError(f"the JSON schema cannot be enforced: {matcher.get_error()}")
        return [cls(matcher.deep_copy()) for _ in range(count)]

    def allowed(self, drafts: Sequence[int] = ()) -> list[bytes]:
        masks = [self._matcher.compute_bitmask()]
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            if not ahead.try_consume_tokens([token]) or ahead.is_error():
                break
            masks.append(ahead.compute_bitmask())
        return masks

    def accept(self, token: int) -> str | None:
        if self._matcher.is_error() or not self._matcher.consume_token(token):
            return f"the JSON schema cannot be enforced: {self._matcher.get_error()}"
        return None
