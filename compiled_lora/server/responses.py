"""Turns a job's progress into OpenAI's responses, whole or as events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from ..outputs import Delta, Logprob
from .client import Stream
from .messages import ApiError, Progress
from .protocol import Generate

_KINDS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_LEAST = -9999.0
"""JSON has no infinity."""


def error_body(error: ApiError) -> dict[str, Any]:
    kind = (
        "server_error" if error.status >= 500 else _KINDS.get(error.status, "invalid_request_error")
    )
    return {
        "error": {
            "message": error.message,
            "type": kind,
            "param": error.param,
            "code": error.status,
        }
    }


class Answer:
    def __init__(self, body: Generate, stream: Stream) -> None:
        self._body, self._stream, self._job = body, stream, stream.job
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if body.is_chat else "text_completion",
            "created": int(time.time()),
            "model": stream.job.model,
        }
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, the characters of its tokens so far."""
        self._generated, self._cached = 0, [0] * len(stream.prompts)

    async def whole(self) -> dict[str, Any]:
        choices = [c async for progress in self._stream.progress() for c in self._choices(progress)]
        choices.sort(key=lambda choice: choice["index"])
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._body.is_chat else {})
        has_usage = self._body.stream_options and self._body.stream_options.include_usage
        head |= {"usage": None} if has_usage else {}
        try:
            async for progress in self._stream.progress():
                yield "".join(_event(head | {"choices": [c]}) for c in self._choices(progress))
        except ApiError as error:
            yield _event(error_body(error))
            return
        if has_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        prompt = sum(tokens for tokens, _ in self._stream.prompts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)},
        }

    def _choices(self, progress: Progress) -> Iterator[dict[str, Any]]:
        for delta in progress.deltas:
            index = progress.prompt * self._job.params.n + delta.index
            is_first = index not in self._offsets
            self._offsets.setdefault(index, 0)
            if self._job.echo and self._body.max_tokens == 0:
                delta = delta._replace(text="", token_ids=[], logprobs=[], finish_reason="length")
            self._generated += len(delta.token_ids)
            self._cached[progress.prompt] = delta.num_cached_tokens
            if self._body.is_chat:
                own = self._chat(delta, is_first)
            else:
                own = self._completion(
                    index, delta, self._stream.prompts[progress.prompt][1] * is_first
                )
            yield {
                "index": index,
                **own,
                "finish_reason": delta.finish_reason,
                "stop_reason": delta.stop_reason,
            }

    def _chat(self, delta: Delta, is_first: bool) -> dict[str, Any]:
        def entry(found: Logprob) -> dict[str, Any]:
            return {
                "token": found.decoded_token or "",
                "logprob": max(found.logprob, _LEAST),
                "bytes": list(found.token_bytes or b""),
            }

        content = [
            entry(entries[token]) | {"top_logprobs": list(map(entry, self._top(entries)))}
            for token, entries in zip(delta.token_ids, delta.logprobs, strict=False)
        ]
        message = {"content": delta.text} | (
            {"role": "assistant", "refusal": None} if is_first else {}
        )
        logprobs = {"content": content, "refusal": None}
        return {
            "delta" if self._job.stream else "message": message,
            "logprobs": None if self._job.params.logprobs is None else logprobs,
        }

    def _completion(self, index: int, delta: Delta, echo: str) -> dict[str, Any]:
        if self._job.params.logprobs is None:
            return {"text": echo + delta.text, "logprobs": None}
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns: dict[str, list[Any]] = {name: [] for name in names}
        own = [
            (entries[t], entries)
            for t, entries in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        for found, entries in (*delta.prompt_logprobs, *own):
            text = found.decoded_token or ""
            top = {e.decoded_token or "": max(e.logprob, _LEAST) for e in entries.values()}
            row = (
                text,
                max(found.logprob, _LEAST) if entries else None,
                top or None,
                self._offsets[index],
            )
            self._offsets[index] += len(text)
            for name, value in zip(names, row, strict=True):
                columns[name].append(value)
        return {"text": echo + delta.text, "logprobs": columns}

    def _top(self, entries: dict[int, Logprob]) -> Sequence[Logprob]:
        return sorted(entries.values(), key=lambda found: found.rank)[: self._job.params.logprobs]


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
