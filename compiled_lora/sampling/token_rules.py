"""Rules that narrow an answer's next token by the ones before it, and need no grammar.

A set of tokens is an integer with a bit for each, in which -1 is all of them.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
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
    """For the start of a sequence, however short, the tokens that would complete one at once."""
    never: int
    """The set of those that are a sequence by themselves."""
    begun: tuple[TokenIds, ...] = ()
    """The starts with which the answer now ends."""

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]]) -> Self:
        endings: dict[TokenIds, list[int]] = {(): []}
        for *start, last in sequences:
            for length in range(1, len(start) + 1):
                endings.setdefault(tuple(start[:length]), [])
            endings[tuple(start)].append(last)
        return cls(endings, _set_of(endings[()]))

    def allowed(self) -> int:
        return ~(self.never | _set_of([t for start in self.begun for t in self.endings[start]]))

    def after(self, token_id: int) -> Self:
        longer = ((*start, token_id) for start in ((), *self.begun))
        return self._replace(begun=tuple(start for start in longer if start in self.endings))


class ThinkingBudget(NamedTuple):
    """Closes an answer's reasoning once it has had so many tokens."""

    opening: TokenIds
    closing: TokenIds
    num_left: int
    is_open: bool
    recent: TokenIds = ()

    def allowed(self) -> int:
        is_spent = self.is_open and self.num_left <= 0
        return 1 << self.closing[-self.num_left % len(self.closing)] if is_spent else _ALL

    def after(self, token_id: int) -> Self:
        recent = (*self.recent, token_id)[-max(len(self.opening), len(self.closing)) :]
        awaited = self.closing if self.is_open else self.opening
        return self._replace(
            num_left=self.num_left - 1 if self.is_open else max(self.num_left, 0),
            is_open=self.is_open != (recent[-len(awaited) :] == awaited),
            recent=recent,
        )


class RuleSet:
    """One answer's rules, and its grammar if it has one: a `scheduler.sequence.Grammar`."""

    def __init__(self, rules: Sequence[TokenRule], grammar: Grammar | None, vocab_size: int):
        self._rules = rules
        self._grammar = grammar
        self._vocab_size = vocab_size

    def bitmasks(self, draft_token_ids: Iterable[int] = ()) -> list[bytes]:
        drafts = list(draft_token_ids)
        rules = self._rules
        sets = [_allowed_by(rules)]
        for token_id in drafts:
            if not sets[-1] >> token_id & 1:
                break
            rules = [rule.after(token_id) for rule in rules]
            sets.append(_allowed_by(rules))
        if self._grammar:
            pairs = zip(sets, self._grammar.bitmasks(drafts), strict=False)
            sets = [own & int.from_bytes(bitmask, "little") for own, bitmask in pairs]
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


def _allowed_by(rules: Iterable[TokenRule]) -> int:
    return functools.reduce(operator.and_, (rule.allowed() for rule in rules), _ALL)


def _set_of(token_ids: Sequence[int]) -> int:
    if not token_ids:
        return 0
    is_member = np.zeros(max(token_ids) + 1, dtype=bool)
    is_member[token_ids] = True
    return int.from_bytes(np.packbits(is_member, bitorder="little").tobytes(), "little")
