"""Turns a job's progress into OpenAI's responses, whole or as events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, TypeAlias

from ..api.outputs import CompletionDelta, Logprob, PositionLogprobs, ScoredToken
from .backend import JobStream
from .messages import ApiError, Progress
from .protocol import GenerationRequest

Json: TypeAlias = dict[str, object]

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MIN_LOGPROB = -9999.0
"""JSON has no infinity."""


def error_body(error: ApiError) -> Json:
    default = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, default)
    return {
        "error": {
            "message": error.message,
            "type": kind,
            "param": error.param,
            "code": error.status,
        }
    }


class _Choice(NamedTuple):
    """One entry of a response's `choices`."""

    position: int
    body: Json


class ResponseWriter:
    """Writes the response to one completion or chat request."""

    def __init__(self, request: GenerationRequest, stream: JobStream) -> None:
        self._request = request
        self._stream = stream
        self._job = stream.job
        self._head: Json = {
            "id": f"{'chatcmpl' if request.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if request.is_chat else "text_completion",
            "created": int(time.time()),
            "model": stream.job.model,
        }
        self._text_offsets: dict[int, int] = {}
        """For each choice that has begun, the characters of its tokens so far."""
        self._num_generated = 0
        self._num_cached = [0] * len(stream.prompts)

    async def whole(self) -> Json:
        """The response, once every answer has ended."""
        choices = [c async for progress in self._stream.progress() for c in self._choices(progress)]
        choices.sort(key=lambda choice: choice.position)
        return self._head | {"choices": [choice.body for choice in choices], "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """The response as server-sent events. An error is the last."""
        options = self._request.stream_options
        has_usage = options and options.include_usage
        head = dict(self._head)
        if self._request.is_chat:
            head["object"] = "chat.completion.chunk"
        if has_usage:
            head["usage"] = None
        try:
            async for progress in self._stream.progress():
                yield "".join(_event(head | {"choices": [c.body]}) for c in self._choices(progress))
        except ApiError as error:
            yield _event(error_body(error))
            return
        if has_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        num_prompt = sum(prompt.num_tokens for prompt in self._stream.prompts)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_generated,
            "total_tokens": num_prompt + self._num_generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_cached)},
        }

    def _choices(self, progress: Progress) -> list[_Choice]:
        return [self._choice(progress.prompt_index, delta) for delta in progress.deltas]

    def _choice(self, prompt_index: int, delta: CompletionDelta) -> _Choice:
        index = prompt_index * self._job.params.n + delta.answer_index
        is_first = index not in self._text_offsets
        self._text_offsets.setdefault(index, 0)
        if self._job.echo and self._request.max_tokens == 0:
            delta = delta._replace(text="", token_ids=[], logprobs=[], finish_reason="length")
        self._num_generated += len(delta.token_ids)
        self._num_cached[prompt_index] = delta.num_cached_tokens
        if self._request.is_chat:
            content = self._chat_content(delta, is_first)
        else:
            echo = self._stream.prompts[prompt_index].echo if is_first else ""
            content = {
                "text": echo + delta.text,
                "logprobs": self._completion_logprobs(index, delta),
            }
        ending = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        return _Choice(index, {"index": index, **content, **ending})

    def _chat_content(self, delta: CompletionDelta, is_first: bool) -> Json:
        message: Json = {"content": delta.text}
        if is_first:
            message |= {"role": "assistant", "refusal": None}
        logprobs = None
        if self._job.params.logprobs is not None:
            entries = [
                _chat_logprob(own) | {"top_logprobs": list(map(_chat_logprob, self._top(position)))}
                for own, position in _scored_tokens(delta)
            ]
            logprobs = {"content": entries, "refusal": None}
        return {"delta" if self._job.stream else "message": message, "logprobs": logprobs}

    def _completion_logprobs(self, index: int, delta: CompletionDelta) -> Json | None:
        if self._job.params.logprobs is None:
            return None
        scored = [*delta.prompt_logprobs, *_scored_tokens(delta)]
        tokens = [own.decoded_token or "" for own, _ in scored]
        offsets = []
        for token in tokens:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += len(token)
        return {
            "tokens": tokens,
            # A prompt's first token has no position to be scored at.
            "token_logprobs": [_finite(own) if position else None for own, position in scored],
            "top_logprobs": [
                {entry.decoded_token or "": _finite(entry) for entry in position.values()} or None
                for _, position in scored
            ],
            "text_offset": offsets,
        }

    def _top(self, position: PositionLogprobs) -> Sequence[Logprob]:
        return sorted(position.values(), key=lambda entry: entry.rank)[: self._job.params.logprobs]


def _scored_tokens(delta: CompletionDelta) -> list[ScoredToken]:
    positions = zip(delta.token_ids, delta.logprobs, strict=True)
    return [ScoredToken(position[token_id], position) for token_id, position in positions]


def _chat_logprob(entry: Logprob) -> Json:
    token_bytes = list(entry.token_bytes or b"")
    return {"token": entry.decoded_token or "", "logprob": _finite(entry), "bytes": token_bytes}


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _MIN_LOGPROB)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
