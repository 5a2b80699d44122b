"""The fields that every request for an answer has, whatever its protocol, and the job they make."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeAlias

from pydantic import Field, StrictInt, Tag

from ...api.request import Chat, Prompt, PromptOptions
from ...api.sampling_params import RepetitionDetectionParams, SamplingParams
from ...api.structured_outputs import StructuredOutputsParams
from ...errors import RequestError
from ..answers import Answers
from ..config import ServingConfig
from ..messages import ApiError, Job, NamedAdapter
from .body import Body, Json, ListOf, at_most, chosen_by, text_or_list
from .writer import WholeWriter

MAX_STOPS: Final = 64
MAX_STOP_LENGTH: Final = 4096
MAX_MIX: Final = 32
MAX_ENTRIES: Final = 1024
"""Of `logit_bias`, and of `chat_template_kwargs`."""

_Stop: TypeAlias = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops: TypeAlias = Annotated[
    Annotated[_Stop, Tag("<text>")]
    | Annotated[ListOf[_Stop], Field(max_length=MAX_STOPS), Tag("<list>")],
    chosen_by(text_or_list, "text or a list of texts"),
]
_LogitBias: TypeAlias = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]], at_most(MAX_ENTRIES)
]


class Served(NamedTuple):
    """What a request is read against."""

    config: ServingConfig
    sampling_defaults: Mapping[str, float] = {}


def json_formats(kind: str, schema: Json | None, param: str) -> list[StructuredOutputsParams]:
    """What a format's `type` holds an answer to: `text`, `json_object` or `json_schema`."""
    if kind == "text":
        return []
    if kind == "json_schema" and schema is None:
        raise ApiError(400, f"{param} lacks its json_schema", param)
    return [StructuredOutputsParams(json=schema if kind == "json_schema" else {"type": "object"})]


class _ScaledAdapter(Body):
    """An entry of `adapters`."""

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class _StructuredOutputs(Body):
    """The field `structured_outputs`."""

    rules: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: ListOf[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(
            self.rules, self.regex, self.choice, self.grammar, self.json_object
        )


class _RepetitionDetection(Body):
    """The field `repetition_detection`."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def params(self) -> RepetitionDetectionParams:
        return RepetitionDetectionParams(
            self.max_pattern_size, self.min_pattern_size, self.min_count
        )


class ModelRequest(Body):
    """A request to the base model, to an adapter or to a mix."""

    model: str | None = None
    adapters: ListOf[_ScaledAdapter] | None = Field(None, max_length=MAX_MIX)

    def model_name(self, config: ServingConfig) -> str:
        return self.model or config.model_names[0]

    def named_adapters(self, config: ServingConfig) -> list[NamedAdapter]:
        name = self.model_name(config)
        own = [] if name in config.model_names else [NamedAdapter(name, 1.0, "model")]
        return own + [
            NamedAdapter(each.name, each.scale, "adapters") for each in self.adapters or ()
        ]


class _SamplingFields(Body):
    """The fields that mean the same in a body as they do in `SamplingParams`."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: Stops | None = None
    stop_token_ids: ListOf[StrictInt] | None = Field(None, max_length=MAX_STOPS)
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: _LogitBias | None = None
    allowed_token_ids: ListOf[StrictInt] | None = None
    bad_words: ListOf[str] | None = None
    skip_special_tokens: bool | None = None


class JobRequest(ModelRequest):
    """A request that runs the model. A subclass makes it a job, and writes its response."""

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: int | None = Field(None, ge=-(2**63), lt=2**63)
    request_id: str | None = Field(None, pattern=r"^[!-~]{1,128}$")

    def job(self, served: Served, request_id: str = "") -> Job:
        """What the engine is to do for this request. Raises ApiError."""
        try:
            return self._job(served)._replace(request_id=self.request_id or request_id)
        except RequestError as error:
            raise ApiError.of(error) from None

    @abc.abstractmethod
    def writer(self, answers: Answers, config: ServingConfig) -> WholeWriter: ...

    @abc.abstractmethod
    def _job(self, served: Served) -> Job: ...

    def _base_job(
        self, served: Served, prompts: Sequence[Prompt | Chat], params: SamplingParams
    ) -> Job:
        """A job with the fields that every route has."""
        if self.truncate_prompt_tokens == 0:
            raise ApiError(400, "truncate_prompt_tokens must not be 0", "truncate_prompt_tokens")
        return Job(
            prompts,
            params,
            self.model_name(served.config),
            self.named_adapters(served.config),
            options=PromptOptions._make(getattr(self, name) for name in PromptOptions._fields),
            priority=self.priority or 0,
        )


class GenerationRequest(JobRequest, _SamplingFields):
    """A request for answers."""

    stream: bool | None = None
    structured_outputs: _StructuredOutputs | None = None
    repetition_detection: _RepetitionDetection | None = None

    def _formats(self) -> list[StructuredOutputsParams]:
        """What the protocol's own fields hold an answer to."""
        return []

    def _sampled_job(
        self, served: Served, prompts: Sequence[Prompt | Chat], **sampling: object
    ) -> Job:
        """A job for answers. `sampling` has the parameters that the protocol names its own way."""
        job = self._base_job(served, prompts, self._sampling_params(served, sampling))
        return job._replace(stream=bool(self.stream))

    def _check_logprobs(self, own: Mapping[str, object], limit: int) -> None:
        top = "top_logprobs" if "top_logprobs" in type(self).model_fields else "logprobs"
        counts = {top: own.get("logprobs"), "prompt_logprobs": own.get("prompt_logprobs")}
        for name, count in counts.items():
            if isinstance(count, int) and limit != -1 and not 0 <= count <= limit:
                raise ApiError(400, f"{name} must be between 0 and {limit} (--max-logprobs)", name)

    def _sampling_params(self, served: Served, own: Mapping[str, object]) -> SamplingParams:
        self._check_logprobs(own, served.config.protocol.max_logprobs)
        formats = self._formats()
        formats += [self.structured_outputs.params()] if self.structured_outputs else []
        if len(formats) > 1:
            raise ApiError(400, "an answer can be held to only one format", "structured_outputs")
        given = {name: getattr(self, name) for name in _SamplingFields.model_fields}
        given |= {
            "structured_outputs": next(iter(formats), None),
            "repetition_detection": self.repetition_detection
            and self.repetition_detection.params(),
            **own,
        }
        fields: dict[str, Any] = {"max_tokens": None, **served.sampling_defaults}
        params = SamplingParams(**fields | {k: v for k, v in given.items() if v is not None})
        # As in vLLM, a generation config's max_new_tokens is a cap as well.
        if (most := fields["max_tokens"]) and params.max_tokens and params.max_tokens > most:
            params = dataclasses.replace(params, max_tokens=most)
        return params
