"""A response that is a list of blocks, each of one kind, as Responses and Messages have it."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...replies.parts import Part, Reasoning, ToolCall
from ..answers import AnswerEvent, Answers
from .writer import Writer, encode


@dataclass
class Block:
    """A run of reasoning, a run of content, or one call."""

    index: int
    first: Part
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """So far. A call's is its arguments."""
        return "".join(self.pieces)


class BlockWriter(Writer):
    """Groups one answer's parts into blocks. A subclass writes each one's start, growth and end."""

    def __init__(self, answers: Answers, *, shows_reasoning: bool) -> None:
        super().__init__(answers)
        self._shows_reasoning = shows_reasoning
        self._blocks: list[Block] = []
        self._last_event: AnswerEvent | None = None

    async def whole(self) -> bytes:
        async for events in self._answers.events():
            for event in events:
                list(self._chunks(event))  # for nobody, but it builds the blocks
        return encode(self._response())

    @abc.abstractmethod
    def _response(self) -> object:
        """As it stands."""

    @abc.abstractmethod
    def _start(self, block: Block) -> Iterator[str]: ...

    @abc.abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[str]: ...

    @abc.abstractmethod
    def _end(self, block: Block) -> Iterator[str]: ...

    def _chunks(self, event: AnswerEvent) -> Iterator[str]:
        self._last_event = event
        for part in event.parts:
            if isinstance(part, Reasoning) and not self._shows_reasoning:
                continue
            block = self._blocks[-1] if self._blocks else None
            if block is None or isinstance(part, ToolCall) or type(block.first) is not type(part):
                previous, block = block, Block(len(self._blocks), part)
                self._blocks.append(block)  # first, since only the last can have been cut short
                yield from self._end(previous) if previous else ()
                yield from self._start(block)
            block.pieces.append(part.arguments if isinstance(part, ToolCall) else part.text)
            yield from self._grow(block, block.pieces[-1])
        if event.finish_reason and self._blocks:
            yield from self._end(self._blocks[-1])
