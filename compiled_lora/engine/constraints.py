"""Builds what narrows a request's tokens: its grammar, and its rules."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from ..api.sampling_params import SamplingParams
from ..errors import RequestError, quote
from ..replies.recognition import ReplyFormat
from ..sampling.token_rules import AllowedTokens, BadWords, RuleSet, ThinkingBudget, TokenRule
from ..scheduler.sequence import Grammar
from ..utils.imports import needing_extra
from .token_text import token_texts
from .vocabulary import Vocabulary, token_ids_of

if TYPE_CHECKING:
    from ..sampling.grammar import GrammarMatcher
    from ..sampling.grammar_check import GrammarChecker

MAX_BAD_WORD_TOKENS: Final = 64


class Constraints:
    """Gives each answer its `Grammar`, if it needs one. Safe on any thread."""

    @functools.cached_property
    def checker(self) -> "GrammarChecker":
        with needing_extra("serve"):
            from ..sampling.grammar_check import GrammarChecker

        return GrammarChecker()

    def for_answers(
        self,
        params: SamplingParams,
        reply: ReplyFormat | None,
        vocabulary: Vocabulary,
        eos_token_ids: frozenset[int],
    ) -> list[Grammar | None]:
        rules = list(_token_rules(params, reply, vocabulary))
        matcher = None
        if params.structured_outputs or (reply and reply.options.holds_calls):
            matcher = self._compile(params, reply, vocabulary, eos_token_ids)
        grammars: list[Grammar | None] = [matcher and matcher.copy() for _ in range(params.n)]
        return [RuleSet(rules, each, vocabulary.size) for each in grammars] if rules else grammars

    def close(self) -> None:
        if "checker" in vars(self):
            self.checker.sandbox.close()

    def _compile(
        self,
        params: SamplingParams,
        reply: ReplyFormat | None,
        vocabulary: Vocabulary,
        eos_token_ids: frozenset[int],
    ) -> "GrammarMatcher":
        checker = self.checker
        from ..replies.grammar import reply_grammar
        from ..sampling.grammar import GrammarMatcher, convert_tokenizer
        from ..sampling.grammar_check import TOOL_SCHEMA, GrammarSource

        if params.ignore_eos or params.min_tokens:
            held = "a JSON schema or another grammar"
            raise RequestError(f"ignore_eos and min_tokens cannot hold with {held}")
        tokenizer = vocabulary.require_tokenizer("structured output")
        converted = convert_tokenizer(tokenizer, vocabulary.size, eos_token_ids)
        subject = TOOL_SCHEMA
        grammar = None
        if params.structured_outputs:
            source = GrammarSource.of(params.structured_outputs)
            subject = source.subject
            grammar = checker.grammar_of(source)
        if reply:
            if reply.tools:  # the trial's vocabulary is of bytes, so it spells the markers out
                trial = reply_grammar(reply._replace(reasoning=None), grammar, special_ids={})
                checker.grammar_of(GrammarSource("llguidance", trial, TOOL_SCHEMA))
            special_ids = {
                str(tokenizer.convert_ids_to_tokens(token_id)): token_id
                for token_id in reply.marker_ids
                if converted.is_special_token(token_id)
            }
            grammar = reply_grammar(reply, grammar, special_ids)
        assert grammar is not None
        return GrammarMatcher.compile(grammar, converted, subject)


def _token_rules(
    params: SamplingParams, reply: ReplyFormat | None, vocabulary: Vocabulary
) -> Iterator[TokenRule]:
    def encode(word: str) -> list[int]:
        tokenizer = vocabulary.require_tokenizer("bad_words")
        token_ids = token_ids_of(word, tokenizer, add_special_tokens=False)
        if not 1 <= len(token_ids) <= MAX_BAD_WORD_TOKENS:
            problem = f"makes {len(token_ids)} tokens, and may have 1 to {MAX_BAD_WORD_TOKENS}"
            raise RequestError(f"the bad word {quote(word)} {problem}", "bad_words")
        return token_ids

    if params.allowed_token_ids:
        yield AllowedTokens.of(vocabulary.check_ids("allowed_token_ids", params.allowed_token_ids))
    if params.bad_words:
        words = [word.lstrip() or word for word in params.bad_words]
        yield BadWords.of(encode(start + word) for word in words for start in ("", " "))
    budget = reply.options.thinking_token_budget if reply else None
    can_run_out = budget is not None and budget < (params.max_tokens or math.inf)
    if reply and reply.reasoning and reply.reasoning_state != "over" and can_run_out:
        if not (reply.closing_ids and reply.reasoning.opening):
            message = "a budget needs a response_template whose reasoning has literal tags"
            raise RequestError(message, "thinking_token_budget")
        texts = token_texts(vocabulary.require_tokenizer("thinking_token_budget"))
        yield ThinkingBudget(
            reply.reasoning.opening.encode(),
            reply.reasoning.closing.encode(),
            reply.closing_ids,
            bytes_of=lambda token_id: token.data if (token := texts[token_id]) else b"",
            num_left=budget or 0,
            is_open=reply.reasoning_state == "open",
        )
