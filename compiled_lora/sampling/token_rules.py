"""Rules that narrow an answer's next token by the ones before it, and need no grammar.

A set of tokens is an integer with a bit for each, in which -1 is all of them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final, NamedTuple, Protocol, Self

import numpy as np

from ..scheduler.sequence import Grammar

_ALL: Final = -1

TokenIds = tuple[int, ...]


class TokenRule(Protocol):
    """Where one answer stands under a rule. It never changes, so answers and drafts share it."""

    def allowed(self) -> int:
        """The set from which the next token must come."""

    def after(self, token_id: int) -> Self: ...


class AllowedTokens(NamedTuple):
    """`allowed_token_ids`."""

    token_set: int

    @classmethod
    def of(cls, token_ids: Sequence[int]) -> Self:
        return cls(_set_of(token_ids))

    def allowed(self) -> int:
        return self.token_set

    def after(self, token_id: int) -> Self:
        return self


class BadWords(NamedTuple):
    """Bans the token that would complete any of some sequences."""

    endings: Mapping[TokenIds, list[int]]
    """For each sequence less its last token, the tokens that would complete one."""
    never: int
    """The set of those that are a sequence by themselves."""
    longest: int
    recent: TokenIds = ()

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]]) -> Self:
        endings: dict[TokenIds, list[int]] = {(): []}
        for *start, last in sequences:
            endings.setdefault(tuple(start), []).append(last)
        return cls(endings, _set_of(endings[()]), longest=max(map(len, endings)) + 1)

    def allowed(self) -> int:
        starts = (self.recent[index:] for index in range(len(self.recent)))
        return ~(self.never | _set_of([t for start in starts for t in self.endings.get(start, ())]))

    def after(self, token_id: int) -> Self:
        return self._replace(recent=(*self.recent, token_id)[-self.longest :])


class ThinkingBudget(NamedTuple):
    """Closes an answer's reasoning once it has had so many tokens.

    It reads the tags as bytes, since one that is not a token of its own has many spellings.
    """

    opening: bytes
    closing: bytes
    closing_ids: TokenIds
    bytes_of: Callable[[int], bytes]
    num_left: int
    is_open: bool
    recent: bytes = b""
    num_closing: int = 0
    """How many of `closing_ids` the answer ends with."""

    def allowed(self) -> int:
        is_spent = self.is_open and self.num_left <= 0
        return 1 << self.closing_ids[self.num_closing] if is_spent else _ALL

    def after(self, token_id: int) -> Self:
        awaited = self.closing if self.is_open else self.opening
        recent = self.recent + self.bytes_of(token_id)
        is_next = token_id == self.closing_ids[self.num_closing]
        return self._replace(
            num_left=self.num_left - self.is_open,
            is_open=self.is_open != (awaited in recent),
            recent=recent.rpartition(awaited)[2][-len(awaited) :],
            num_closing=(self.num_closing + 1) % len(self.closing_ids) if is_next else 0,
        )


class RuleSet:
    """One answer's rules, and its grammar if it has one: a `scheduler.sequence.Grammar`."""

    def __init__(self, rules: Sequence[TokenRule], grammar: Grammar | None, vocab_size: int):
        self._rules = rules
        self._grammar = grammar
        self._vocab_size = vocab_size

    def bitmasks(self, draft_token_ids: Iterable[int] = ()) -> list[bytes]:
        drafts = list(draft_token_ids)
        by_grammar = [_ALL] * (len(drafts) + 1)
        if self._grammar:
            by_grammar = [int.from_bytes(mask, "little") for mask in self._grammar.bitmasks(drafts)]
        rules = self._rules
        sets = [_narrowed(by_grammar[0], rules)]
        for token_id, token_set in zip(drafts, by_grammar[1:], strict=False):
            if not sets[-1] >> token_id & 1:
                break
            rules = [rule.after(token_id) for rule in rules]
            sets.append(_narrowed(token_set, rules))
        return list(map(self._as_bitmask, sets))

    def accept(self, token_id: int) -> str | None:
        self._rules = [rule.after(token_id) for rule in self._rules]
        return self._grammar.accept(token_id) if self._grammar else None

    def _as_bitmask(self, token_set: int) -> bytes:
        if token_set == _ALL:
            return b""
        return (token_set & (1 << self._vocab_size) - 1).to_bytes(
            -(-self._vocab_size // 8), "little"
        )


def _narrowed(token_set: int, rules: Iterable[TokenRule]) -> int:
    for rule in rules:
        narrowed = token_set & rule.allowed()
        # A budget waits while its tag may not come, as when a grammar is in mid-character.
        if narrowed or not isinstance(rule, ThinkingBudget):
            token_set = narrowed
    return token_set


def _set_of(token_ids: Sequence[int]) -> int:
    if not token_ids:
        return 0
    is_member = np.zeros(max(token_ids) + 1, dtype=bool)
    is_member[token_ids] = True
    return int.from_bytes(np.packbits(is_member, bitorder="little").tobytes(), "little")
