"""What the HTTP routes need of whatever answers them: one engine, or several on Ray."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from .messages import ApiError, Job, Progress, PromptInfo, TokenizerQuery

_MANY_POSITIONS = 256
"""Log-probabilities at more positions than this take milliseconds to write out."""


class JobStream:
    """A job that an engine has accepted. It holds its place in the queue until it is closed."""

    def __init__(self, job_id: int, job: Job) -> None:
        self.job_id = job_id
        self.job = job
        self.prompts: Sequence[PromptInfo] = ()
        self.num_sequences = len(job.prompts) * job.params.n
        self.num_unfinished = self.num_sequences
        self.events: asyncio.Queue[Progress | ApiError] = asyncio.Queue()

    async def progress(self) -> AsyncIterator[Progress]:
        """Yield the job's events until every answer has ended, or raise its ApiError."""
        while self.num_unfinished:
            event = await self.events.get()
            if isinstance(event, ApiError):
                raise event
            for delta in event.deltas:
                if delta.finish_reason == "error":
                    raise ApiError(400 if delta.is_user_error else 500, str(delta.stop_reason))
                self.num_unfinished -= delta.finish_reason is not None
            num_positions = sum(len(d.logprobs) + len(d.prompt_logprobs) for d in event.deltas)
            if num_positions <= _MANY_POSITIONS:
                yield event
                continue
            for delta in event.deltas:
                yield event._replace(deltas=[delta])
                await asyncio.sleep(0)  # so that other clients are served in between


class Backend(Protocol):
    """Runs jobs and keeps adapters by name. Each method may raise ApiError."""

    is_alive: bool
    max_model_len: int
    sampling_defaults: Mapping[str, float]
    """For fields that a request leaves out, if the model's generation config is followed."""

    async def open(self, job: Job) -> JobStream:
        """Start a job, once it has been checked. Cancelling this aborts it."""

    def close(self, stream: JobStream) -> None:
        """Abort what has not finished of a job. Closing twice is harmless."""

    async def ask_tokenizer(self, query: TokenizerQuery) -> object: ...

    async def load_adapter(self, name: str, path: str, inplace: bool) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def list_adapters(self) -> dict[str, str]:
        """Paths by name."""

    async def metrics(self) -> bytes:
        """In Prometheus's text format."""
