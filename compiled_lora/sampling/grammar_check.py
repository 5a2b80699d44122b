"""Makes a user's constraint into a grammar that is known to be safe to compile in this process.

llguidance recurses natively, and a deep grammar would crash it, so each is tried in a sandbox.
"""

import functools
import json
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Final, Literal, NamedTuple, Self, TypeVar

import llguidance

from ..api.structured_outputs import JsonSchema, StructuredOutputsParams
from ..errors import RequestError, shorten
from ..utils.json_pointer import resolve
from ..utils.sandbox import Sandbox, SandboxError

MAX_GRAMMAR_CHARACTERS: Final = 2**20
MAX_REFERENCE_DEPTH: Final = 256
MAX_TRIAL_SECONDS: Final = 5

_T = TypeVar("_T")
_TRIAL_STACK_BYTES = 2**23
_TRIAL_ANSWER_BYTES = 128
# With free whitespace, a model may fill its whole answer with it.
ON_ONE_LINE: "llguidance._lib.JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_IN_A_SCHEMAS_TERMS = {
    "NoExtensionBias": "no JSON matches it, as when a $ref leads only to itself",
    "ff_tokens": "it forces too long a text, by minItems or by a $ref that never ends",
    " items": "it has too many choices at one place, among optional properties or in anyOf",
    "lexer error": "a pattern, format or enum is too complex",
}
"""By a piece of llguidance's message, which speaks of parsers."""
_stack_size_lock = threading.Lock()


class Subject(NamedTuple):
    """What a grammar was made from, as an error names it."""

    noun: str
    param: str

    def explain(self, error: str) -> str:
        """A short reason why it cannot be enforced, from llguidance's or the sandbox's."""
        reason = error.removesuffix("\n<non-verbose/>")
        if "schema" in self.noun:
            found = (ours for theirs, ours in _IN_A_SCHEMAS_TERMS.items() if theirs in error)
            reason = next(found, reason)
        return f"{self.noun} cannot be enforced: {shorten(reason)}"

    def refusal(self, error: object) -> RequestError:
        return RequestError(self.explain(str(error)), self.param)


JSON_SCHEMA: Final = Subject("the JSON schema", "response_format")
TOOL_SCHEMA: Final = Subject("a tool's schema", "tools")


class GrammarSource(NamedTuple):
    """A constraint as text, in one of the forms that llguidance reads."""

    form: Literal["json", "regex", "choice", "grammar", "llguidance"]
    text: str
    subject: Subject

    @classmethod
    def of(cls, given: StructuredOutputsParams) -> Self:
        def subject(noun: str) -> Subject:
            return Subject(noun, "structured_outputs")

        if given.regex is not None:
            return cls("regex", given.regex, subject("the regex"))
        if given.grammar is not None:
            return cls("grammar", given.grammar, subject("the grammar"))
        if given.choice is not None:
            return cls("choice", json.dumps(given.choice), subject("the choice"))
        schema = {"type": "object"} if given.json is None else given.json
        return cls("json", schema if isinstance(schema, str) else _as_json(schema), JSON_SCHEMA)


class GrammarChecker:
    """Checks grammars, and remembers the last few that have passed. Safe on any thread."""

    def __init__(self) -> None:
        self.sandbox = Sandbox(try_grammar)
        self._checked = functools.lru_cache(64)(functools.partial(_check, self.sandbox))

    def grammar_of(self, source: GrammarSource) -> str:
        """The grammar in llguidance's JSON, for `new_matcher`. Raises RequestError."""
        if (size := len(source.text)) > MAX_GRAMMAR_CHARACTERS:
            reason = f"it has {size:,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}"
            raise source.subject.refusal(reason)
        return self._checked(source)


def new_matcher(
    tokenizer: llguidance.LLTokenizer, grammar: str, stack_bytes: int = 4 * _TRIAL_STACK_BYTES
) -> llguidance.LLMatcher:
    """Compile a grammar, with more stack than its trial had, whatever the calling thread has."""
    limits = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
    return _with_stack(
        stack_bytes, lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    )


def try_grammar(source: GrammarSource) -> str:
    """Compile a grammar, and write the start of an answer by it. Returns llguidance's form."""
    source.text.encode()  # fails on a lone surrogate
    if source.form == "json":
        _check_references(json.loads(source.text))
        grammar = llguidance.LLMatcher.grammar_from_json_schema(source.text, defaults=ON_ONE_LINE)
    else:
        grammar = llguidance.grammar_from(source.form, source.text)
    if source.form in ("grammar", "choice"):  # which come as Lark
        grammar = json.dumps({"grammars": [{"lark_grammar": grammar}]})
    matcher = new_matcher(llguidance.LLTokenizer("byte"), grammar, _TRIAL_STACK_BYTES)
    choose = random.Random(0).choice
    for _ in range(_TRIAL_ANSWER_BYTES):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if matcher.is_stopped():
            break
        matcher.consume_token(choose(allowed))
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return grammar


def _as_json(schema: JsonSchema) -> str:
    try:
        return json.dumps(dict(schema), separators=(",", ":"), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise JSON_SCHEMA.refusal(f"it is not JSON: {error}") from error


def _check(sandbox: Sandbox[GrammarSource, str], source: GrammarSource) -> str:
    try:
        return sandbox.call(source, program=source.text, max_seconds=MAX_TRIAL_SECONDS)
    except SandboxError as error:
        raise source.subject.refusal(error) from error


def _with_stack(num_bytes: int, function: Callable[[], _T]) -> _T:
    with ThreadPoolExecutor(1, "compiled_lora-grammar") as thread:
        with _stack_size_lock:  # Python has only a setting for every new thread
            usual = threading.stack_size(num_bytes)
            try:
                result = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return result.result()


def _check_references(root: object) -> None:
    """Refuse a long chain of `$ref`s. As in llguidance, each is followed only once.

    Only the trial bounds references that are not JSON pointers.
    """
    followed = {"#"}

    def follow(schema: object, depth: int) -> None:
        if depth > MAX_REFERENCE_DEPTH:
            raise ValueError(f"its $refs go deeper than the limit of {MAX_REFERENCE_DEPTH}")
        for reference in _references_in(schema):
            if reference not in followed:
                followed.add(reference)
                follow(resolve(reference, root), depth + 1)

    follow(root, 0)


def _references_in(schema: object) -> Iterator[str]:
    pending = [schema]
    while pending:
        match pending.pop():
            case dict(fields):
                if isinstance(reference := fields.get("$ref"), str):
                    yield reference
                pending += (v for k, v in fields.items() if k not in ("$defs", "definitions"))
            case list(items):
                pending += items
