"""A job's answers as the one stream of events from which every protocol writes its response."""

import functools
import importlib
import threading
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..api.outputs import CompletionDelta
from ..errors import RequestError
from ..replies.parts import Content, Part
from .backend import JobStream
from .messages import ApiError, PromptInfo

if TYPE_CHECKING:
    from ..replies.parser import ReplyParser


class AnswerEvent(NamedTuple):
    """What one answer has gained."""

    choice: int
    """The answer's place among all of the job's."""
    prompt: PromptInfo
    is_first: bool
    parts: Sequence[Part]
    """The delta's text, as far as it is certain what that is."""
    finish_reason: str | None
    """The delta's, or `tool_calls`."""
    delta: CompletionDelta


class Answers:
    """Follows one job, and counts its tokens."""

    def __init__(self, stream: JobStream) -> None:
        self.job = stream.job
        self.num_prompt_tokens = sum(prompt.num_tokens for prompt in stream.prompts)
        self.num_output_tokens = 0
        self.error: ApiError | None = None
        """What has ended it early, if anything has."""
        self._stream = stream
        self._num_cached = [0] * len(stream.prompts)
        self._parsers: dict[int, ReplyParser | None] = {}
        """By choice, for each answer that has begun."""

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._num_cached)

    async def events(self) -> AsyncIterator[list[AnswerEvent]]:
        """Yield what each step has brought, until every answer has ended. Raises ApiError."""
        try:
            async for progress in self._stream.progress():
                yield [self._event(progress.prompt_index, delta) for delta in progress.deltas]
        except RequestError as error:
            self.error = ApiError.of(error)
            raise self.error from error
        except ApiError as error:
            self.error = error
            raise

    def _event(self, prompt_index: int, delta: CompletionDelta) -> AnswerEvent:
        choice = prompt_index * self.job.params.n + delta.answer_index
        prompt = self._stream.prompts[prompt_index]
        if is_first := choice not in self._parsers:
            self._parsers[choice] = _parser_for(prompt)
        if self.job.only_scores:
            delta = _without_token(delta)
        self.num_output_tokens += len(delta.token_ids)
        self._num_cached[prompt_index] = delta.num_cached_tokens
        parts: list[Part] = [Content(delta.text)] if delta.text else []
        finish_reason: str | None = delta.finish_reason
        if parser := self._parsers[choice]:
            parts = parser.feed(delta.text) + (parser.finish() if finish_reason else [])
            if finish_reason == "stop" and parser.num_calls:
                finish_reason = "tool_calls"
        return AnswerEvent(choice, prompt, is_first, parts, finish_reason, delta)


def _without_token(delta: CompletionDelta) -> CompletionDelta:
    """A scored prompt's delta, in which nothing shows of the token that was drawn and dropped."""
    if delta.finish_reason == "abort":  # so it may lack its scores
        return delta
    return delta._replace(
        text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
    )


def _parser_for(prompt: PromptInfo) -> "ReplyParser | None":
    if prompt.reply is None:
        return None
    from ..replies.parser import ReplyParser  # see `preload_parser`

    return ReplyParser(prompt.reply)


def preload_parser() -> None:
    """Import transformers' parser, which takes a second that neither start-up nor the loop has."""
    import_it = functools.partial(importlib.import_module, "..replies.parser", __package__)
    threading.Thread(target=import_it, daemon=True).start()
