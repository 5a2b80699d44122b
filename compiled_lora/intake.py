"""Checks a request against the model, so that nothing invalid reaches a step."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from jinja2 import TemplateError

from .request import Chat, Prompt, SamplingParams
from .step import Grammar

_FOR_THE_TEMPLATE = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
"""`apply_chat_template` keeps its other arguments to itself."""


@dataclasses.dataclass(frozen=True)
class Intake:
    tokenizer: Any
    vocab_size: int
    max_length: int
    stop_tokens: frozenset[int]
    """The model's end-of-sequence tokens."""

    def for_adapters(self, tokenizer: Any, vocab_size: int | None) -> "Intake":
        return dataclasses.replace(
            self,
            tokenizer=self.tokenizer if tokenizer is None else tokenizer,
            vocab_size=vocab_size or self.vocab_size,
        )

    @functools.cached_property
    def eos_tokens(self) -> frozenset[int]:
        tokens = {*self.stop_tokens, getattr(self.tokenizer, "eos_token_id", None)}
        return frozenset(t for t in tokens if t is not None and 0 <= t < self.vocab_size)

    def prompt(self, prompt: Prompt | Chat) -> tuple[str | None, list[int]]:
        """The prompt's text, if it has one, and its tokens."""
        prompt = self._render(prompt) if isinstance(prompt, Chat) else prompt
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping):
            raise ValueError(f"a prompt is text or {{'prompt_token_ids': [...]}}, not {prompt!r}")
        if unknown := fields.keys() - {"prompt", "prompt_token_ids"}:
            raise ValueError(f"prompt fields that are not supported: {sorted(unknown)}")
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if not isinstance(text, str | None) or (text is None and ids is None):
            raise ValueError("a prompt needs text under 'prompt', or 'prompt_token_ids'")
        if ids is None:
            ids = self.require_tokenizer("a text prompt").encode(text)
        tokens = self._token_ids("the prompt", ids)
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) >= self.max_length:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for an answer "
                f"within max_model_len ({self.max_length}): shorten it, or raise max_model_len"
            )
        return text, tokens

    def params(self, params: SamplingParams) -> SamplingParams:
        """A checked copy, which later changes to the caller's object do not reach."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be SamplingParams, not {params!r}")
        params = dataclasses.replace(params)
        self._token_ids("logit_bias", params.logit_bias or ())
        self._token_ids("stop_token_ids", params.stop_token_ids or ())
        if params.stop:
            self.require_tokenizer("a stop string")
        for name in ("logprobs", "prompt_logprobs"):
            if (top := getattr(params, name)) == -1:
                setattr(params, name, self.vocab_size)
            elif top is not None and top > self.vocab_size:
                raise ValueError(
                    f"{name} is {top}, but the vocabulary has {self.vocab_size} tokens"
                )
        return params

    def grammars(
        self, schema: Mapping[str, Any] | None, params: SamplingParams
    ) -> Sequence[Grammar | None]:
        """One for each answer."""
        if schema is None:
            return [None] * params.n
        if params.ignore_eos or params.min_tokens:
            raise ValueError("ignore_eos and min_tokens cannot hold with a JSON schema")
        from .decoding.grammar import JsonGrammar

        tokenizer = self.require_tokenizer("a JSON schema")
        return JsonGrammar.for_answers(
            params.n, schema, tokenizer, self.vocab_size, self.eos_tokens
        )

    def require_tokenizer(self, what: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs the tokenizer, which skip_tokenizer_init left out")
        return self.tokenizer

    def _render(self, chat: Chat) -> Prompt:
        tokenizer = self.require_tokenizer("chat")
        if not (chat.template or tokenizer.chat_template):
            raise ValueError("the model has no chat template: pass chat_template (--chat-template)")
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        if unusable := chat.options.keys() & (reserved - _FOR_THE_TEMPLATE):
            raise ValueError(f"chat_template_kwargs may not set {', '.join(sorted(unusable))}")
        # OpenAI's newer name for the system role, which few templates know.
        is_known = "developer" in tokenizer.get_chat_template(
            chat.template, chat.options.get("tools")
        )
        messages = [
            {**m, "role": "system"} if m["role"] == "developer" and not is_known else m
            for m in chat.messages
        ]
        opening = {"add_generation_prompt": not chat.options.get("continue_final_message")}
        try:
            text = tokenizer.apply_chat_template(
                messages, chat_template=chat.template, tokenize=False, **{**opening, **chat.options}
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refused the messages: {error}") from error
        # The template has written the special tokens.
        return {
            "prompt": text,
            "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False),
        }

    def _token_ids(self, where: str, ids: Any) -> list[int]:
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise ValueError(f"{where} must hold token ids, not {ids!r}")
        tokens = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        # Types and extremes, not each token in turn: prompts are long.
        for kind in set(map(type, tokens)):
            if kind is bool or not issubclass(kind, Integral):
                raise ValueError(f"{where} must hold integer token ids, not {kind.__name__}")
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                raise ValueError(
                    f"{where} has token id {token}, outside the vocabulary of {self.vocab_size}"
                )
        return list(map(int, tokens))
