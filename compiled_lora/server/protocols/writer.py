"""What a protocol must do to write a response, and the parts that all of them share."""

import abc
import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Final

from ...api.outputs import Logprob, ScoredToken
from ..answers import AnswerEvent, Answers
from ..messages import ApiError
from .body import Json

ERROR_TYPES: Final = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_CHARACTERS_AT_ONCE = 2**16
_MIN_LOGPROB = -9999.0
"""JSON has no infinity."""


class WholeWriter(abc.ABC):
    """Writes the response to one request, from its answers' events."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers

    @abc.abstractmethod
    async def whole(self) -> bytes:
        """The response in JSON, once every answer has ended. Raises ApiError."""


class Writer(WholeWriter):
    """Can write it as a stream too."""

    async def stream(self) -> AsyncIterator[str]:
        """The response as server-sent events. An error is the last."""
        if opening := "".join(self._opening()):
            yield opening
        try:
            async for events in self._answers.events():
                text = ""
                for event in events:
                    text += "".join(self._chunks(event))
                    if len(text) > _CHARACTERS_AT_ONCE:  # each answer may repeat a scored prompt
                        yield text
                        text = ""
                        await asyncio.sleep(0)
                yield text
        except ApiError as error:
            yield self._failure(error)
        else:
            yield "".join(self._closing())

    def _opening(self) -> Iterable[str]:
        return ()

    @abc.abstractmethod
    def _chunks(self, event: AnswerEvent) -> Iterator[str]: ...

    @abc.abstractmethod
    def _closing(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def _failure(self, error: ApiError) -> str: ...


def openai_error(error: ApiError) -> Json:
    """An error as OpenAI's routes give it."""
    default = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = ERROR_TYPES.get(error.status, default)
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.status}
    return {"error": fields}


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def with_list(fields: Json, name: str, entries: Mapping[int, bytes]) -> bytes:
    """An object's JSON with one more field: a list of encoded entries, given by index."""
    in_order = b",".join(entries[index] for index in sorted(entries))
    return b"{%b,%b:[%b]}" % (encode(fields)[1:-1], encode(name), in_order)


def openai_usage(answers: Answers) -> Json:
    return {
        "prompt_tokens": answers.num_prompt_tokens,
        "completion_tokens": answers.num_output_tokens,
        "total_tokens": answers.num_prompt_tokens + answers.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": answers.num_cached_tokens},
    }


def data_event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def typed_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\n{data_event({'type': kind, **fields})}"


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _MIN_LOGPROB)


def token_logprobs(token: ScoredToken, num_top: int | None, *, as_ids: bool = False) -> Json:
    """A token's log-probability and those of its position's likeliest, as chats give them."""

    def described(token_id: int) -> Json:
        entry = token.position[token_id]
        name = f"token_id:{token_id}" if as_ids else entry.decoded_token or ""
        return {"token": name, "logprob": finite(entry), "bytes": list(entry.token_bytes or b"")}

    likeliest = sorted(token.position, key=lambda each: token.position[each].rank)[:num_top]
    return described(token.token_id) | {"top_logprobs": list(map(described, likeliest))}
