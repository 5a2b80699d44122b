"""What passes between the HTTP process and the engine's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Self, TypeAlias

from ..api.outputs import CompletionDelta
from ..api.pooling_params import PoolingParams
from ..api.request import Chat, Prompt, PromptOptions
from ..api.sampling_params import SamplingParams
from ..errors import AsleepError, UserError, quote
from ..replies.recognition import ReplyFormat

_MAX_MESSAGE: Final = 4096


@dataclass
class ApiError(Exception):
    """A failure, as an HTTP client is told of it."""

    status: int
    message: str
    param: str | None = None

    def __post_init__(self) -> None:
        # Whatever it quotes, it can be sent: a lone surrogate has no UTF-8.
        self.message = self.message[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: UserError) -> Self:
        """The client's mistake, or a call that has come while the engine is asleep."""
        return cls(503 if isinstance(error, AsleepError) else 400, str(error), error.param)

    @classmethod
    def unknown_model(cls, name: str, param: str) -> Self:
        return cls(404, f"no model or adapter is named {quote(name)}", param)

    @classmethod
    def unknown_adapter(cls, name: str) -> Self:
        return cls(404, f"no adapter is named {quote(name)}", "lora_name")

    @classmethod
    def name_in_use(cls, name: str) -> Self:
        return cls(400, f"the name {name!r} is taken: set load_inplace to replace it", "lora_name")

    @classmethod
    def queue_full(cls) -> Self:
        return cls(429, "the queue is full: try again later")

    @classmethod
    def internal(cls) -> Self:
        """A fault of ours, whose details are not for clients."""
        return cls(500, "the request failed; the server's log has the cause")

    @classmethod
    def client_gone(cls) -> Self:
        """Ends the work for a client that has disconnected. Nobody reads it."""
        return cls(499, "the client has gone")

    def __reduce__(self) -> tuple[type["ApiError"], tuple[int, str, str | None]]:
        return ApiError, (self.status, self.message, self.param)


class NamedAdapter(NamedTuple):
    """An adapter that a request asks for."""

    name: str
    scale: float
    param: str
    """The field of the request that names it."""


class Job(NamedTuple):
    """One HTTP request's work. Choice i is answer i % n of prompt i // n."""

    prompts: Sequence[Prompt | Chat]
    params: SamplingParams
    model: str
    adapters: Sequence[NamedAdapter]
    """The one that `model` names, if it names one, and then those mixed with it."""
    stream: bool = False
    echo: bool = False
    only_scores: bool = False
    """Whether its prompts are only to be scored: a token is drawn for each, and dropped."""
    returns_token_ids: bool = False
    options: PromptOptions = PromptOptions()
    priority: int = 0
    request_id: str = ""
    """The HTTP request's, for the log."""
    pooling: PoolingParams | None = None
    """Takes the place of `params`, if its prompts are to be classified or embedded."""

    @property
    def grammar(self) -> object:
        """What its answers are held to, which may be slow to compile, or None."""
        prompt = self.prompts[0]
        if isinstance(prompt, Chat) and prompt.reply and prompt.reply.holds_calls:
            return self.params.structured_outputs, prompt.reply.tools
        return self.params.structured_outputs


class Tokenize(NamedTuple):
    """Asks for a prompt's `Tokens`."""

    prompt: str | Chat
    options: PromptOptions = PromptOptions()
    returns_names: bool = False


class Tokens(NamedTuple):
    """A prompt, as the model would be given it."""

    ids: list[int]
    names: list[str] | None


class Detokenize(NamedTuple):
    """Asks for the text of token ids."""

    token_ids: Sequence[int]


class DescribeTokenizer(NamedTuple):
    """Asks for a tokenizer's settings."""


class TokenizerQuery(NamedTuple):
    """A question for the tokenizer of the base model, or of an adapter."""

    adapters: Sequence[NamedAdapter]
    question: Tokenize | Detokenize | DescribeTokenizer


class PromptInfo(NamedTuple):
    """What the engine has made of one of a job's prompts."""

    num_tokens: int
    echo: str
    """Its text, if the job asked for that."""
    token_ids: list[int] | None = None
    """Likewise."""
    reply: ReplyFormat | None = None
    """If its answers are more than content."""


class Ready(NamedTuple):
    """The engine's first message, unless that is the error that has kept it from starting."""

    max_model_len: int
    sampling_defaults: Mapping[str, float] = {}


class EngineState(NamedTuple):
    """The engine steps if neither holds."""

    is_paused: bool
    is_sleeping: bool


EngineInfo: TypeAlias = Mapping[str, Mapping[str, object] | None]
"""The sections of vLLM's config, as far as we have them."""


class RemoteCall(NamedTuple):
    """Asks for a method of `EngineProcess` to be run."""

    call_id: int
    method: str
    arguments: tuple[object, ...]


class RemoteResult(NamedTuple):
    """The end of a `RemoteCall`."""

    call_id: int
    value: object
    """An ApiError if the call failed."""


class Progress(NamedTuple):
    """What one of a job's prompts has gained."""

    job_id: int
    prompt_index: int
    deltas: Sequence[CompletionDelta]


class Failure(NamedTuple):
    """Takes the place of a job's progress that could not be reported, and ends the job."""

    job_id: int
    error: ApiError


Events: TypeAlias = list[Progress | Failure]
"""One message, with all that a step has brought."""
