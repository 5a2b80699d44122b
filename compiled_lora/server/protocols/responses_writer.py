"""The response of OpenAI's /v1/responses, whole or as events."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...replies.parts import Content, Reasoning, ToolCall
from ..answers import AnswerEvent, Answers
from ..messages import ApiError
from .blocks import Block, BlockWriter
from .body import Json
from .writer import token_logprobs, typed_event


class _Names(NamedTuple):
    """What one kind of block is called."""

    id_prefix: str
    text: str


_NAMES = {
    Reasoning: _Names("rs", "reasoning_text"),
    Content: _Names("msg", "output_text"),
    ToolCall: _Names("fc", "function_call_arguments"),
}


class ResponsesWriter(BlockWriter):
    """Writes each block as an item of `output`."""

    def __init__(self, answers: Answers, echoed: Json, *, shows_reasoning: bool) -> None:
        """`echoed` are the request's fields that a response repeats."""
        super().__init__(answers, shows_reasoning=shows_reasoning)
        job = answers.job
        self._head: Json = {
            "id": f"resp_{job.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model,
            "temperature": job.params.temperature,
            "top_p": job.params.top_p,
            "max_output_tokens": job.params.max_tokens,
            "store": False,
            "background": False,
            "truncation": "disabled",
            **echoed,
        }
        self._sequence_numbers = itertools.count()
        self._token_ids: list[int] = []
        self._unsent_logprobs: list[Json] = []
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)
        """By the index of a block."""

    def _opening(self) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response())

    def _chunks(self, event: AnswerEvent) -> Iterator[str]:
        self._token_ids += event.delta.token_ids
        num_top = self._answers.job.params.logprobs
        self._unsent_logprobs += (token_logprobs(token, num_top) for token in event.delta.logprobs)
        return super()._chunks(event)

    def _start(self, block: Block) -> Iterator[str]:
        item = self._item(block, "in_progress")
        is_call = isinstance(block.first, ToolCall)
        item |= {} if is_call else {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not is_call:
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def _grow(self, block: Block, text: str) -> Iterator[str]:
        fields = self._place(block)
        if isinstance(block.first, Content):
            fields["logprobs"] = self._unsent_logprobs
            self._logprobs[block.index] += self._unsent_logprobs
            self._unsent_logprobs = []
        yield self._event(f"{_NAMES[type(block.first)].text}.delta", **fields, delta=text)

    def _end(self, block: Block) -> Iterator[str]:
        place = self._place(block)
        done = f"{_NAMES[type(block.first)].text}.done"
        if isinstance(block.first, ToolCall):
            yield self._event(done, **place, name=block.first.name, arguments=block.text)
        else:
            yield self._event(done, **place, text=block.text, logprobs=self._logprobs[block.index])
            yield self._event("content_part.done", **place, part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _closing(self) -> Iterator[str]:
        yield self._event(self._status(), response=self._response())

    def _failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self._event("failed", response=self._response() | failed)

    def _status(self) -> str:
        reason = self._last_event.finish_reason if self._last_event else None
        if reason is None:
            return "in_progress"
        return "completed" if reason in ("stop", "tool_calls") else "incomplete"

    def _response(self) -> Json:
        status = self._status()
        is_long = self._last_event and self._last_event.finish_reason == "length"
        details = {"reason": "max_output_tokens" if is_long else None}
        return self._head | {
            "status": status,
            "error": None,
            "incomplete_details": details if status == "incomplete" else None,
            "output": list(map(self._item, self._blocks)),
            "usage": None if status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        answers = self._answers
        return {
            "input_tokens": answers.num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answers.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answers.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens()},
            "total_tokens": answers.num_prompt_tokens + answers.num_output_tokens,
        }

    def _num_reasoning_tokens(self) -> int:
        """Those up to the end of its closing tag, or all if they are reasoning to the end."""
        reply = self._last_event.prompt.reply if self._last_event else None
        if not (reply and reply.closing_ids):
            return 0
        closing = list(reply.closing_ids)
        closing = closing[:1] if closing[0] in reply.marker_ids else closing
        ends = range(len(closing), len(self._token_ids) + 1)
        found = (end for end in ends if self._token_ids[end - len(closing) : end] == closing)
        is_unclosed = self._blocks and isinstance(self._blocks[-1].first, Reasoning)
        return next(found, len(self._token_ids) if is_unclosed else 0)

    def _item(self, block: Block, status: str = "completed") -> Json:
        is_cut = block is self._blocks[-1] and self._status() == "incomplete"
        if is_cut and status == "completed" and not isinstance(block.first, ToolCall):
            status = "incomplete"
        item: Json = {"id": self._id(block), "status": status}
        match block.first:
            case ToolCall(id=call_id, name=name):
                call = {"call_id": call_id, "name": name, "arguments": block.text}
                return item | {"type": "function_call", **call}
            case Reasoning():
                return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _NAMES[type(block.first)].text, "text": block.text}
        if isinstance(block.first, Content):
            part |= {"annotations": [], "logprobs": self._logprobs[block.index]}
        return part

    def _place(self, block: Block) -> Json:
        within = {} if isinstance(block.first, ToolCall) else {"content_index": 0}
        return {"item_id": self._id(block), "output_index": block.index, **within}

    def _id(self, block: Block) -> str:
        return f"{_NAMES[type(block.first)].id_prefix}_{self._answers.job.request_id}_{block.index}"

    def _event(self, kind: str, **fields: object) -> str:
        return typed_event(
            f"response.{kind}", sequence_number=next(self._sequence_numbers), **fields
        )
