"""OpenAI's /v1/completions."""

from typing import Annotated, Final, TypeAlias

from pydantic import Field, StrictInt, Tag

from ...api.outputs import Logprob, ScoredToken
from ...api.prompt_lists import each_prompt
from ..answers import AnswerEvent, Answers
from ..config import ServingConfig
from ..messages import ApiError, Job
from .body import Json, ListOf, chosen_by
from .choices import ChoicesRequest, ChoicesWriter
from .generation import Served
from .writer import Writer, finite

MAX_RULES: Final = 2**20
"""Allowed ids and bad words' characters, over all prompts, since each has its own copy."""


def _form_of_prompt(value: object) -> str | None:
    """A list's first item says what the rest must be."""
    match value:
        case str():
            return "<text>"
        case [str(), *_]:
            return "<texts>"
        case [list(), *_]:
            return "<lists of ids>"
        case [] | [int() | float(), *_]:
            return "<ids>"
    return None


Prompts: TypeAlias = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[ListOf[StrictInt], Tag("<ids>")]
    | Annotated[ListOf[str], Tag("<texts>")]
    | Annotated[ListOf[ListOf[StrictInt]], Tag("<lists of ids>")],
    chosen_by(_form_of_prompt, "text, token ids, or a list of either"),
]


class CompletionRequest(ChoicesRequest):
    """The body of /v1/completions."""

    prompt: Prompts
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = None
    echo: bool | None = None

    def writer(self, answers: Answers, config: ServingConfig) -> Writer:
        return _CompletionWriter(self, answers, config.protocol)

    def _job(self, served: Served) -> Job:
        prompts = each_prompt(self.prompt) or [[]]  # an empty list is one prompt, without tokens
        size = len(self.allowed_token_ids or ()) + sum(map(len, self.bad_words or ()))
        if size * len(prompts) > MAX_RULES:
            counted = "allowed_token_ids and the characters of bad_words, times the prompts,"
            raise ApiError(400, f"{counted} may come to {MAX_RULES:,}", "prompt")
        prompt_logprobs = self.prompt_logprobs
        if prompt_logprobs is None and self.echo:
            prompt_logprobs = self.logprobs
        only_scores = self.max_tokens == 0 and bool(self.echo or prompt_logprobs is not None)
        job = self._sampled_job(
            served,
            prompts,
            max_tokens=1 if only_scores else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        return job._replace(echo=bool(self.echo), only_scores=only_scores)


class _CompletionWriter(ChoicesWriter):
    """Writes text, and log-probabilities in four lists."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, event: AnswerEvent) -> Json:
        text = event.delta.text
        return {
            "text": event.prompt.echo + text if event.is_first else text,
            "logprobs": None if self._job.params.logprobs is None else self._logprobs(event),
            **self._about_the_prompt(event),
        }

    def _logprobs(self, event: AnswerEvent) -> Json:
        echoed = event.delta.prompt_logprobs if self._job.echo else []
        scored = [*echoed, *event.delta.logprobs]
        answer_offset = len(event.prompt.echo)
        return {
            "tokens": [self._name(token.token_id, token.own) for token in scored],
            # A prompt's first token has no position to be scored at.
            "token_logprobs": [finite(token.own) if token.position else None for token in scored],
            "top_logprobs": [self._logprobs_by_name(token) or None for token in scored],
            "text_offset": [
                *(token.text_offset for token in echoed),
                *(answer_offset + token.text_offset for token in event.delta.logprobs),
            ],
        }

    def _name(self, token_id: int, entry: Logprob) -> str:
        """A token's text or, as OpenAI writes a part of a character, its bytes."""
        if self._names_tokens_by_id:
            return f"token_id:{token_id}"
        text = entry.decoded_token or ""
        return text if text.encode() == (entry.token_bytes or b"") else _spelt_in_bytes(entry)

    def _logprobs_by_name(self, token: ScoredToken) -> dict[str, float]:
        """A position's entries, its own token's first. Of two with one text, one is in bytes."""
        by_name: dict[str, float] = {}
        for token_id, entry in token.position.items():
            name = self._name(token_id, entry)
            by_name.setdefault(_spelt_in_bytes(entry) if name in by_name else name, finite(entry))
        return by_name


def _spelt_in_bytes(entry: Logprob) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes or b"")
