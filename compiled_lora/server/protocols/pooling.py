"""OpenAI's /v1/embeddings and vLLM's /classify."""

import abc
import asyncio
import base64
import struct
import time
from collections.abc import Callable
from typing import ClassVar, Literal, cast

from pydantic import Field

from ...api.outputs import ClassificationOutput, EmbeddingOutput, PoolingOutput
from ...api.pooling_params import PoolingParams, PoolingType
from ...api.prompt_lists import each_prompt
from ...api.sampling_params import SamplingParams
from ..answers import Answers
from ..config import ServingConfig
from ..messages import ApiError, Job
from .body import Json, ListOf
from .chat import ChatFields, ChatMessage
from .completions import Prompts
from .generation import JobRequest, Served
from .writer import WholeWriter, encode, openai_usage, with_list


class _PoolingRequest(JobRequest, ChatFields):
    """The fields that the two routes share: prompts, or one chat."""

    id_prefix: ClassVar[str]

    input: Prompts | None = None
    messages: ListOf[ChatMessage] = Field(default_factory=list)
    use_activation: bool | None = None

    def writer(self, answers: Answers, config: ServingConfig) -> WholeWriter:
        return _ListWriter(answers, self.id_prefix, self._entry)

    @abc.abstractmethod
    def _pooling_params(self) -> PoolingParams: ...

    @abc.abstractmethod
    def _entry(self, output: PoolingOutput) -> Json:
        """The route's own fields of an entry of `data`."""

    def _job(self, served: Served) -> Job:
        if bool(self.input) == bool(self.messages):
            raise ApiError(400, "give either input or messages, and not empty", "input")
        prompts = each_prompt(self.input) if self.input else [self.chat(served.config.protocol)]
        job = self._base_job(served, prompts, SamplingParams())
        return job._replace(pooling=self._pooling_params())


class ClassifyRequest(_PoolingRequest):
    """The body of /classify."""

    id_prefix = "classify"

    def _pooling_params(self) -> PoolingParams:
        return PoolingParams("classify")

    def _entry(self, output: PoolingOutput) -> Json:
        own = cast(ClassificationOutput, output)
        return {
            "label": own.label,
            "probs": own.logits if self.use_activation is False else own.probs,
            "logits": own.logits,
            "num_classes": own.num_classes,
        }


class EmbeddingRequest(_PoolingRequest):
    """The body of /v1/embeddings."""

    id_prefix = "embd"

    encoding_format: Literal["float", "base64"] | None = None
    pooling: PoolingType | None = None
    normalize: bool | None = None
    """`use_activation` is vLLM's newer name for it."""

    def _pooling_params(self) -> PoolingParams:
        given = {self.normalize, self.use_activation}
        if given == {True, False}:
            raise ApiError(400, "normalize contradicts use_activation", "normalize")
        return PoolingParams("embed", self.pooling or "last", normalize=False not in given)

    def _entry(self, output: PoolingOutput) -> Json:
        vector = cast(EmbeddingOutput, output).embedding
        if self.encoding_format != "base64":
            return {"object": "embedding", "embedding": vector}
        packed = struct.pack(f"<{len(vector)}f", *vector)
        return {"object": "embedding", "embedding": base64.b64encode(packed).decode()}


class _ListWriter(WholeWriter):
    """Writes a list with an entry for each prompt."""

    def __init__(
        self, answers: Answers, id_prefix: str, entry_of: Callable[[PoolingOutput], Json]
    ) -> None:
        super().__init__(answers)
        self._id_prefix = id_prefix
        self._entry_of = entry_of

    async def whole(self) -> bytes:
        answers = self._answers
        entries: dict[int, bytes] = {}
        async for events in answers.events():
            for event in events:
                if event.finish_reason != "stop" or event.delta.pooled is None:
                    raise ApiError(503, "a pause has aborted the request: try again")
                entry = {"index": event.choice, **self._entry_of(event.delta.pooled)}
                entries[event.choice] = encode(entry)
                await asyncio.sleep(0)  # so that other clients are served in between
        fields: Json = {
            "id": f"{self._id_prefix}-{answers.job.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": answers.job.model,
            "usage": openai_usage(answers),
        }
        return with_list(fields, "data", entries)
