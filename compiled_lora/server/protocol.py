"""The bodies of requests. A field that would change the answer, and that we lack, is refused."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Annotated, ClassVar, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from ..api.request import Chat, JsonSchema, Prompt
from ..api.sampling_params import SamplingParams
from ..errors import RequestError
from .messages import ApiError, Job, NamedAdapter, ServingConfig

MAX_N: Final = 128
MAX_LOGPROBS: Final = 20
MAX_STOPS: Final = 64
MAX_MIX: Final = 32

_ANY_VALUE = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_ANY_VALUE |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
# Fields that we lack, with the values at which they ask for nothing.
_IDLE_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "include_obfuscation": [False],
    "parallel_tool_calls": [True, False],
    "modalities": [["text"]],
    "suffix": [""],
    "use_beam_search": [False],
}
_SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "max_tokens",
    "logprobs",
}
"""Fields that mean the same in a body as they do there."""
_ENDINGS = {"add_generation_prompt", "continue_final_message"}


class Body(BaseModel):
    """A JSON object of a request, which refuses any unknown field that asks for something."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def model_post_init(self, _: object) -> None:
        for name, value in (self.model_extra or {}).items():
            if (
                value is not None
                and name not in _ANY_VALUE
                and value not in _IDLE_VALUES.get(name, ())
            ):
                raise ApiError(400, f"the field {name!r} is not supported", name)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the body"
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{where}: {first['msg']}", param) from None


class LoadAdapterRequest(Body):
    """The body of /v1/load_lora_adapter."""

    lora_name: str
    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    load_inplace: bool = False


class UnloadAdapterRequest(Body):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str


class _ScaledAdapter(Body):
    """An entry of `adapters`."""

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class _StreamOptions(Body):
    """The field `stream_options`."""

    include_usage: bool | None = None


class _NamedSchema(Body):
    """The field `response_format.json_schema`."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    rules: dict[str, object] = Field(alias="schema")


class _ResponseFormat(Body):
    """The field `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class GenerationRequest(Body):
    """The fields that completions and chat share."""

    is_chat: ClassVar[bool] = False

    model: str | None = None
    adapters: list[_ScaledAdapter] | None = Field(None, max_length=MAX_MIX)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int | None = Field(None, le=MAX_N)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = Field(None, max_length=MAX_STOPS)
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=1024
    )
    skip_special_tokens: bool | None = None

    @abc.abstractmethod
    def job(self, config: ServingConfig) -> Job:
        """What the engine is to do for this request."""

    def _job(
        self,
        config: ServingConfig,
        prompts: list[Prompt | Chat],
        *,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
    ) -> Job:
        if isinstance(self.stop, list) and len(self.stop) > MAX_STOPS:
            raise ApiError(400, f"stop may hold {MAX_STOPS} strings", "stop")
        try:
            params = SamplingParams(
                **self.model_dump(include=_SAMPLING, exclude_none=True),
                max_tokens=max_tokens,
                logprobs=logprobs,
                prompt_logprobs=logprobs if echo else None,
            )
        except RequestError as error:
            raise ApiError(400, str(error), error.param) from None
        model = self.model or config.model_names[0]
        adapters = [] if model in config.model_names else [NamedAdapter(model, 1.0, "model")]
        adapters += (
            NamedAdapter(each.name, each.scale, "adapters") for each in self.adapters or ()
        )
        return Job(
            prompts,
            params,
            model,
            adapters,
            json_schema=self._schema(),
            stream=bool(self.stream),
            echo=echo,
        )

    def _schema(self) -> JsonSchema | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema", "response_format")
        return wanted.json_schema.rules


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool | None = None

    def job(self, config: ServingConfig) -> Job:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        each: Sequence[object] = [self.prompt] if is_one else self.prompt
        prompts: list[Prompt | Chat] = [
            p if isinstance(p, str) else {"prompt_token_ids": p} for p in each
        ]
        # To score a prompt, clients ask for its echo and no tokens. We draw one and drop it.
        max_tokens = 1 if self.echo and self.max_tokens == 0 else self.max_tokens
        return self._job(
            config, prompts, max_tokens=max_tokens, logprobs=self.logprobs, echo=bool(self.echo)
        )


class _TextPart(Body):
    """One part of a message's content."""

    type: Literal["text"]
    text: str


class _Message(Body):
    """An entry of `messages`."""

    role: str
    content: str | list[_TextPart]
    name: str | None = None
    annotations: list[object] | None = None
    tool_calls: list[object] | None = Field(None, max_length=0)

    def plain(self) -> dict[str, str]:
        """The message as chat templates take it."""
        parts = self.content
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {"role": self.role, "content": text} | ({"name": self.name} if self.name else {})


class ChatCompletionRequest(GenerationRequest):
    """The body of /v1/chat/completions."""

    is_chat = True

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = None

    def job(self, config: ServingConfig) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = self.model_dump(include=_ENDINGS, exclude_none=True)
        messages = [message.plain() for message in self.messages]
        chat = Chat(messages, config.chat_template, (self.chat_template_kwargs or {}) | options)
        max_tokens = self.max_completion_tokens
        return self._job(
            config,
            [chat],
            max_tokens=self.max_tokens if max_tokens is None else max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
