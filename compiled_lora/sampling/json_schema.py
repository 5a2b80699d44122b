"""Makes a JSON schema into a grammar that is known to be safe to compile in this process.

llguidance recurses natively, and a deep schema would crash it, so each is tried in a sandbox.
"""

import functools
import json
import random
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

import llguidance

from ..api.request import JsonSchema
from ..errors import RequestError, shorten
from ..utils.sandbox import Sandbox, SandboxError

MAX_SCHEMA_CHARACTERS: Final = 2**20
MAX_REFERENCE_DEPTH: Final = 256

_T = TypeVar("_T")
_TRIAL_STACK_BYTES = 2**23
_TRIAL_ANSWER_BYTES = 128
# With free whitespace, a model may fill its whole answer with it.
_ON_ONE_LINE: "llguidance._lib.JsonCompileOptions" = {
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


def explain(error: str) -> str:
    """A short reason why a schema cannot be enforced, from llguidance's or the sandbox's."""
    error = error.removesuffix("\n<non-verbose/>")
    reason = next((ours for theirs, ours in _IN_A_SCHEMAS_TERMS.items() if theirs in error), error)
    return f"the JSON schema cannot be enforced: {shorten(reason)}"


class SchemaChecker:
    """Checks schemas, and remembers the last few that have passed. Safe on any thread."""

    def __init__(self) -> None:
        self.sandbox = Sandbox(try_schema)
        self._grammar_of_text = functools.lru_cache(64)(functools.partial(_check, self.sandbox))

    def grammar_of(self, schema: JsonSchema) -> str:
        """The schema in llguidance's form, for `new_matcher`. Raises RequestError."""
        try:
            text = json.dumps(dict(schema), separators=(",", ":"), ensure_ascii=False)
            text.encode()  # fails on a lone surrogate
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(explain(f"it is not JSON: {error}"), "response_format") from error
        if len(text) > MAX_SCHEMA_CHARACTERS:
            reason = f"it has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}"
            raise RequestError(explain(reason), "response_format")
        return self._grammar_of_text(text)


def new_matcher(
    tokenizer: llguidance.LLTokenizer, grammar: str, stack_bytes: int = 4 * _TRIAL_STACK_BYTES
) -> llguidance.LLMatcher:
    """Compile a grammar, with more stack than its trial had, whatever the calling thread has."""
    limits = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
    return _with_stack(
        stack_bytes, lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    )


def try_schema(text: str) -> str:
    """Compile a schema, and write the start of an answer by it. Returns its grammar."""
    _check_references(json.loads(text))
    grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_ON_ONE_LINE)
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


def _check(sandbox: Sandbox[str, str], text: str) -> str:
    try:
        return sandbox.call(text, program=text)
    except SandboxError as error:
        raise RequestError(explain(str(error)), "response_format") from error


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
    """Refuse a long chain of `$ref`s. As in llguidance, each is followed only once."""
    followed = {"#"}

    def follow(schema: object, depth: int) -> None:
        if depth > MAX_REFERENCE_DEPTH:
            raise ValueError(f"its $refs go deeper than the limit of {MAX_REFERENCE_DEPTH}")
        for reference in _references_in(schema):
            if reference not in followed:
                followed.add(reference)
                follow(_target_of(reference, root), depth + 1)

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


def _target_of(reference: str, root: object) -> object:
    """What a JSON pointer names, or None. Only the trial bounds other kinds of reference."""
    if not reference.startswith("#/"):
        return None
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root
