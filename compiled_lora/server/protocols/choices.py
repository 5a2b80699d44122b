"""What OpenAI's two completions routes share: their fields, and a response made of `choices`."""

import abc
import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import ClassVar, Final, Literal

from pydantic import Field

from ...api.outputs import ScoredToken
from ...api.request import Chat, Prompt
from ...api.structured_outputs import StructuredOutputsParams
from ..answers import AnswerEvent, Answers
from ..messages import ApiError, Job
from .body import Body, Json, ListOf
from .config import ProtocolConfig
from .generation import GenerationRequest, Served, json_formats
from .writer import Writer, data_event, encode, finite, openai_error, openai_usage, with_list

MAX_N: Final = 128


class _StreamOptions(Body):
    """The field `stream_options`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _NamedSchema(Body):
    """The field `response_format.json_schema`."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    rules: Json = Field(alias="schema")


class _ResponseFormat(Body):
    """The field `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def formats(self) -> list[StructuredOutputsParams]:
        schema = self.json_schema.rules if self.json_schema else None
        return json_formats(self.type, schema, "response_format")


class ChoicesRequest(GenerationRequest):
    """The fields that completions and chat completions share."""

    n: int | None = Field(None, le=MAX_N)
    max_tokens: int | None = Field(None, ge=0)
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None
    guided_grammar: str | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def _sampled_job(
        self, served: Served, prompts: Sequence[Prompt | Chat], **sampling: object
    ) -> Job:
        job = super()._sampled_job(served, prompts, n=self.n, **sampling)
        return job._replace(returns_token_ids=bool(self.return_token_ids))

    def _formats(self) -> list[StructuredOutputsParams]:
        return self._guided() + (self.response_format.formats() if self.response_format else [])

    def _guided(self) -> list[StructuredOutputsParams]:
        """From vLLM's older fields."""
        return [
            StructuredOutputsParams(**{kind: value})
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        ]


class ChoicesWriter(Writer):
    """Writes a response that has a choice for each answer. A subclass says what is in one."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: ChoicesRequest, answers: Answers, config: ProtocolConfig) -> None:
        super().__init__(answers)
        self._job = job = answers.job
        self._wants_prompt_logprobs = request.prompt_logprobs is not None
        as_ids = request.return_tokens_as_token_ids
        self._names_tokens_by_id = config.return_tokens_as_token_ids if as_ids is None else as_ids
        options = request.stream_options or _StreamOptions()
        self._ends_with_usage = options.include_usage or config.force_include_usage
        self._always_has_usage = config.force_include_usage or (
            options.include_usage and options.continuous_usage_stats
        )
        self._head: Json = {
            "id": f"{self.id_prefix}-{job.request_id}",
            "object": self.chunk_object if job.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model,
        }
        if self._ends_with_usage:
            self._head["usage"] = None

    async def whole(self) -> bytes:
        """Encodes one choice at a time, since all at once could hold the loop for seconds."""
        choices: dict[int, bytes] = {}
        fields = dict(self._head)
        async for events in self._answers.events():
            for event in events:
                fields |= self._beside_choices(event)
                choices[event.choice] = encode(self._choice(event))
                await asyncio.sleep(0)
        return with_list(fields | {"usage": openai_usage(self._answers)}, "choices", choices)

    @abc.abstractmethod
    def _content(self, event: AnswerEvent) -> Json:
        """The route's own fields of a choice."""

    def _beside_choices(self, event: AnswerEvent) -> Json:
        return {}

    def _about_the_prompt(self, event: AnswerEvent) -> Json:
        """What was asked for of an answer's prompt, with its first event."""
        fields: Json = {}
        if event.is_first and event.prompt.token_ids is not None:
            fields["prompt_token_ids"] = event.prompt.token_ids
        if event.is_first and self._wants_prompt_logprobs:
            fields["prompt_logprobs"] = list(map(_by_token_id, event.delta.prompt_logprobs))
        return fields

    def _choice(self, event: AnswerEvent) -> Json:
        choice = {
            "index": event.choice,
            **self._content(event),
            "finish_reason": event.finish_reason,
            "stop_reason": event.delta.stop_reason,
        }
        if self._job.returns_token_ids:
            choice["token_ids"] = event.delta.token_ids
        return choice

    def _chunks(self, event: AnswerEvent) -> Iterator[str]:
        chunk = {**self._head, **self._beside_choices(event), "choices": [self._choice(event)]}
        if self._always_has_usage:
            chunk["usage"] = openai_usage(self._answers)
        yield data_event(chunk)

    def _closing(self) -> Iterator[str]:
        if self._ends_with_usage:
            yield data_event(self._head | {"choices": [], "usage": openai_usage(self._answers)})
        yield "data: [DONE]\n\n"

    def _failure(self, error: ApiError) -> str:
        return data_event(openai_error(error))


def _by_token_id(token: ScoredToken) -> Json | None:
    return {
        str(token_id): {"logprob": finite(e), "rank": e.rank, "decoded_token": e.decoded_token}
        for token_id, e in token.position.items()
    } or None
