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
        self._begun_choices: set[int] = set()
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
        is_first = index not in self._begun_choices
        self._begun_choices.add(index)
        if self._job.echo and self._request.max_tokens == 0:
            delta = delta._replace(text="", token_ids=[], logprobs=[], finish_reason="length")
        self._num_generated += len(delta.token_ids)
        self._num_cached[prompt_index] = delta.num_cached_tokens
        if self._request.is_chat:
            content = self._chat_content(delta, is_first)
        else:
            echo = self._stream.prompts[prompt_index].echo
            content = {
                "text": echo + delta.text if is_first else delta.text,
                "logprobs": self._completion_logprobs(delta, answer_offset=len(echo)),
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
                for own, position, _ in delta.logprobs
            ]
            logprobs = {"content": entries, "refusal": None}
        return {"delta" if self._job.stream else "message": message, "logprobs": logprobs}

    def _completion_logprobs(self, delta: CompletionDelta, answer_offset: int) -> Json | None:
        if self._job.params.logprobs is None:
            return None
        scored = [*delta.prompt_logprobs, *delta.logprobs]
        return {
            "tokens": [_token_name(token.own) for token in scored],
            # A prompt's first token has no position to be scored at.
            "token_logprobs": [_finite(token.own) if token.position else None for token in scored],
            "top_logprobs": [_logprobs_by_name(token) or None for token in scored],
            "text_offset": [
                *(token.text_offset for token in delta.prompt_logprobs),
                *(answer_offset + token.text_offset for token in delta.logprobs),
            ],
        }

    def _top(self, position: PositionLogprobs) -> Sequence[Logprob]:
        return sorted(position.values(), key=lambda entry: entry.rank)[: self._job.params.logprobs]


def _token_name(entry: Logprob) -> str:
    """A token's text or, as OpenAI writes a part of a character, its bytes."""
    text = entry.decoded_token or ""
    return text if text.encode() == (entry.token_bytes or b"") else _spelt_in_bytes(entry)


def _spelt_in_bytes(entry: Logprob) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes or b"")


def _logprobs_by_name(token: ScoredToken) -> dict[str, float]:
    """A position's entries, its own token's first. Of two with one text, the second is in bytes."""
    by_name: dict[str, float] = {}
    for entry in token.position.values():
        name = _token_name(entry)
        by_name.setdefault(_spelt_in_bytes(entry) if name in by_name else name, _finite(entry))
    return by_name


def _chat_logprob(entry: Logprob) -> Json:
    token_bytes = list(entry.token_bytes or b"")
    return {"token": entry.decoded_token or "", "logprob": _finite(entry), "bytes": token_bytes}


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _MIN_LOGPROB)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
