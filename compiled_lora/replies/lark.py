"""Writes a grammar in llguidance's Lark, in which markers may be tokens of their own."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Final

from ..api.structured_outputs import JsonSchema
from ..sampling.grammar_check import MAX_GRAMMAR_CHARACTERS, ON_ONE_LINE, TOOL_SCHEMA

TEXT: Final = "TEXT"
"""Any text, even none. No special token is text, nor two characters that the parser reserves."""


class Lark:
    """A grammar's rules so far. Each method returns an expression to use in another."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """A marker that is not in `special_ids` is spelt out."""
        self._special_ids = special_ids
        self._special = re.compile(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})")
        self._rules: dict[str, str] = {TEXT: r"/[^\x01\x02]*/"}
        self._num_characters = 0

    def source(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )

    def rule(self, body: str, name: str | None = None) -> str:
        """Give an expression a name, or give another body to one that has been declared."""
        self._num_characters += len(body)
        if self._num_characters > MAX_GRAMMAR_CHARACTERS:  # a schema's parts may be written often
            reason = f"the tools' grammar exceeds {MAX_GRAMMAR_CHARACTERS:,} characters"
            raise TOOL_SCHEMA.refusal(reason)
        name = name or f"rule{len(self._rules)}"
        self._rules[name] = body
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, f"TERMINAL{len(self._rules)}")

    def literal(self, text: str) -> str:
        pieces = self._pieces(text)
        return " ".join(
            f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else json.dumps(piece)
            for piece in pieces or [""]
        )

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        first, *rest = self._pieces(marker)
        if first in self._special_ids:
            return f"{TEXT} {self.literal(marker)}"
        name = f"rule{len(self._rules)}"
        self.rule(f"{TEXT} {self.literal(first)}", f"{name}[lazy]")
        return " ".join([name, *map(self.literal, rest)])

    def json(self, schema: JsonSchema) -> str:
        return self.rule(f"%json {json.dumps({'x-guidance': ON_ONE_LINE, **schema})}")

    def _pieces(self, text: str) -> list[str]:
        return [piece for piece in self._special.split(text) if piece]


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
