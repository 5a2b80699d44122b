"""The response of Anthropic's /v1/messages, whole or as events."""

import json
from collections.abc import Iterator

from ...replies.parts import Reasoning, ToolCall
from ..answers import AnswerEvent
from ..messages import ApiError
from .blocks import Block, BlockWriter
from .body import Json
from .writer import ERROR_TYPES, typed_event


def anthropic_error(error: ApiError) -> Json:
    """An error as Anthropic's routes give it."""
    default = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = (ERROR_TYPES | {413: "request_too_large"}).get(error.status, default)
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessagesWriter(BlockWriter):
    """Writes each block as one of `content`."""

    def _chunks(self, event: AnswerEvent) -> Iterator[str]:
        if event.is_first:  # and not before, since only now is it known how much was cached
            yield typed_event("message_start", message=self._response())
        yield from super()._chunks(event)

    def _start(self, block: Block) -> Iterator[str]:
        yield typed_event("content_block_start", index=block.index, content_block=_content(block))

    def _grow(self, block: Block, text: str) -> Iterator[str]:
        match block.first:
            case ToolCall():
                delta = {"type": "input_json_delta", "partial_json": text}
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": text}
            case _:
                delta = {"type": "text_delta", "text": text}
        yield typed_event("content_block_delta", index=block.index, delta=delta)

    def _end(self, block: Block) -> Iterator[str]:
        yield typed_event("content_block_stop", index=block.index)

    def _closing(self) -> Iterator[str]:
        yield typed_event("message_delta", delta=self._ending(), usage=self._usage())
        yield typed_event("message_stop")

    def _failure(self, error: ApiError) -> str:
        return typed_event("error", error=anthropic_error(error)["error"])

    def _response(self) -> Json:
        return {
            "id": f"msg_{self._answers.job.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._answers.job.model,
            "content": list(map(_content, self._blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        event = self._last_event
        if event is None or event.finish_reason is None:
            return {"stop_reason": None, "stop_sequence": None}
        if event.finish_reason == "stop" and isinstance(stop := event.delta.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        reasons = {"stop": "end_turn", "tool_calls": "tool_use"}
        return {
            "stop_reason": reasons.get(event.finish_reason, "max_tokens"),
            "stop_sequence": None,
        }

    def _usage(self) -> Json:
        answers = self._answers
        return {
            "input_tokens": answers.num_prompt_tokens - answers.num_cached_tokens,
            "cache_read_input_tokens": answers.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answers.num_output_tokens,
        }


def _content(block: Block) -> Json:
    match block.first:
        case ToolCall(id=call_id, name=name):
            arguments = json.loads(block.text or "{}")
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
