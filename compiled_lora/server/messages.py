"""What passes between the HTTP process and the engine's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..outputs import Delta
from ..request import Chat, Prompt, SamplingParams


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.message, self.param)


class Setup(NamedTuple):
    model: str
    settings: Mapping[str, Any]
    model_names: Sequence[str]
    adapters: Sequence[tuple[str, str]]
    """Names and paths, to load at start-up."""
    lora_root: str | None
    chat_template: str | None


class Front(NamedTuple):
    """The settings of the HTTP side."""

    host: str
    port: int
    keys: Sequence[str]
    updating: bool
    """Whether adapters may be loaded and unloaded."""
    most_sequences: int


class Job(NamedTuple):
    """One HTTP request's work. Choice i is answer i % n of prompt i // n."""

    prompts: Sequence[Prompt | Chat]
    params: SamplingParams
    model: str
    mix: Sequence[tuple[str, float]]
    json_schema: Mapping[str, Any] | None
    stream: bool
    echo: bool


class Call(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    number: int
    value: Any
    """An ApiError if the call failed. Start-up is call 0."""


class Progress(NamedTuple):
    """What one of a job's prompts has gained. The job's number is that of its call."""

    number: int
    prompt: int
    deltas: Sequence[Delta]
