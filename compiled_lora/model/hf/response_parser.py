"""transformers' response parser, under a limit of time. It needs no torch and no tokenizer.

A response template's patterns may come with an adapter, and they run where others are served.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

MAX_SECONDS_AT_ONCE: Final = 0.5
MAX_SECONDS_FOR_A_CHARACTER: Final = 1e-4


class RegionEvent(NamedTuple):
    """A field has opened, gained text or closed."""

    type: str
    """`region_open`, `region_chunk` or `region_close`."""
    field: str
    text: str = ""
    value: object = None


class TimeBudget:
    """The time that one reply's patterns may take: some in hand, and more for each character."""

    def __init__(self) -> None:
        self._in_hand = MAX_SECONDS_AT_ONCE
        self._deadline = 0.0

    @contextlib.contextmanager
    def spent_on(self, text: str) -> Iterator[None]:
        allowance = self._in_hand + len(text) * MAX_SECONDS_FOR_A_CHARACTER
        self._deadline = time.thread_time() + min(allowance, MAX_SECONDS_AT_ONCE)
        try:
            yield
        finally:
            self._in_hand = self._deadline - time.thread_time()

    def seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left


class _TimedPattern(NamedTuple):
    """Stands in for a compiled pattern, as far as the parser uses one."""

    pattern: "regex.Pattern[str]"
    budget: TimeBudget

    def search(self, text: str, start: int, partial: bool = False) -> "regex.Match[str] | None":
        return self.pattern.search(text, start, partial=partial, timeout=self.budget.seconds_left())

    def match(self, text: str, start: int) -> "regex.Match[str] | None":
        return self.pattern.match(text, start, timeout=self.budget.seconds_left())


class RegionParser:
    """Parses one text by a template's fields. Raises TimeoutError, and whatever the parser does."""

    def __init__(
        self,
        fields: Mapping[str, Mapping[str, object]],
        budget: TimeBudget,
        tools: Sequence[Mapping[str, object]] = (),
    ) -> None:
        """Arguments that are written as bare text are cast by the schemas of `tools`."""
        self._budget = budget
        self._tag_patterns = [tag for field in fields.values() for tag in _tag_patterns(field)]
        template = load_response_template({"start_anchor_pattern": r"\A", "fields": dict(fields)})
        for name, field in template.fields.items():
            template.fields[name] = dataclasses.replace(
                field,
                open_re=field.open_re and _TimedPattern(field.open_re, budget),
                close_re=field.close_re and _TimedPattern(field.close_re, budget),
            )
        described: list[Any] = list(tools)
        self._parser = ResponseParser(template, prefix="", tools=described)

    def feed(self, text: str) -> list[RegionEvent]:
        with self._budget.spent_on(text):
            for pattern in self._tag_patterns:  # which the parser would run with no limit
                regex.findall(pattern, text, regex.DOTALL, timeout=self._budget.seconds_left())
            return list(map(_event, self._parser.feed(text)))

    def finish(self) -> list[RegionEvent]:
        with self._budget.spent_on(""):
            _, events = self._parser.finalize()
        return list(map(_event, events))


def _event(fields: Mapping[str, Any]) -> RegionEvent:
    return RegionEvent(fields["type"], fields["field"], fields.get("text", ""), fields.get("value"))


def _tag_patterns(value: object) -> Iterator[str]:
    for name, item in value.items() if isinstance(value, Mapping) else ():
        yield from [item] if name == "tag_pattern" else _tag_patterns(item)
