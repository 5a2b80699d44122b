"""The bodies of requests. A field that would change the answer, and that we lack, is refused."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Annotated, ClassVar, Final, Literal, TypeAlias

from pydantic import AfterValidator, Field, StrictInt, Tag
from pydantic_core import PydanticCustomError

from ..api.request import Chat, JsonSchema, Prompt
from ..api.sampling_params import SamplingParams
from ..api.vllm_options import accepts_field
from ..errors import RequestError
from .body import Body, ListOf, at_most, chosen_by
from .config import ServingConfig
from .messages import ApiError, Job, NamedAdapter

MAX_N: Final = 128
MAX_LOGPROBS: Final = 20
MAX_STOPS: Final = 64
MAX_STOP_LENGTH: Final = 4096
MAX_MIX: Final = 32
MAX_ENTRIES: Final = 1024
"""Of `logit_bias`, and of `chat_template_kwargs`."""

_SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "max_tokens",
    "logprobs",
}
"""Fields that mean the same in a body as they do there."""
_ENDINGS = {"add_generation_prompt", "continue_final_message"}


def _text_or_list(value: object) -> str | None:
    if isinstance(value, str):
        return "<text>"
    return "<list>" if isinstance(value, list) else None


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


def _check_scalar(value: object) -> object:
    if isinstance(value, list | dict):
        raise PydanticCustomError("scalar_type", "Input should be a number, a boolean or text")
    return value


_Prompts: TypeAlias = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[ListOf[StrictInt], Tag("<ids>")]
    | Annotated[ListOf[str], Tag("<texts>")]
    | Annotated[ListOf[ListOf[StrictInt]], Tag("<lists of ids>")],
    chosen_by(_form_of_prompt, "text, token ids, or a list of either"),
]
_Stop: TypeAlias = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Stops: TypeAlias = Annotated[
    Annotated[_Stop, Tag("<text>")]
    | Annotated[ListOf[_Stop], Field(max_length=MAX_STOPS), Tag("<list>")],
    chosen_by(_text_or_list, "text or a list of texts"),
]
_Content: TypeAlias = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[ListOf[dict[str, object]], Tag("<list>")],
    chosen_by(_text_or_list, "text or a list of parts"),
]
_LogitBias: TypeAlias = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]], at_most(MAX_ENTRIES)
]
_TemplateVariables: TypeAlias = Annotated[
    dict[str, Annotated[object, AfterValidator(_check_scalar)]], at_most(MAX_ENTRIES)
]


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
    adapters: ListOf[_ScaledAdapter] | None = Field(None, max_length=MAX_MIX)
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
    stop: _Stops | None = None
    stop_token_ids: ListOf[StrictInt] | None = Field(None, max_length=MAX_STOPS)
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: _LogitBias | None = None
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
        given = {name: value for name, value in self if name in _SAMPLING and value is not None}
        try:
            params = SamplingParams(
                **given,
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

    prompt: _Prompts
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


class _Message(Body):
    """An entry of `messages`."""

    role: str
    content: _Content
    name: str | None = None
    annotations: list[object] | None = None
    tool_calls: list[object] | None = Field(None, max_length=0)

    def plain(self) -> dict[str, object]:
        """The message as the engine takes it, which is where its parts are checked."""
        named = {"name": self.name} if self.name else {}
        content = self.content
        if not isinstance(content, str):
            content = [
                {k: v for k, v in part.items() if not accepts_field(k, v)} for part in content
            ]
        return {"role": self.role, "content": content, **named}


class ChatCompletionRequest(GenerationRequest):
    """The body of /v1/chat/completions."""

    is_chat = True

    messages: ListOf[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: _TemplateVariables | None = None

    def job(self, config: ServingConfig) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = self.model_dump(include=_ENDINGS, exclude_none=True)
        messages = [message.plain() for message in self.messages]
        chat = Chat(
            messages, config.protocol.chat_template, (self.chat_template_kwargs or {}) | options
        )
        max_tokens = self.max_completion_tokens
        return self._job(
            config,
            [chat],
            max_tokens=self.max_tokens if max_tokens is None else max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
