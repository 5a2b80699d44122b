"""The body of OpenAI's /v1/responses. Nothing is stored, so each has its whole conversation."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, Tag

from ...api.structured_outputs import StructuredOutputsParams
from ..answers import Answers
from ..config import ServingConfig
from ..messages import ApiError, Job
from .body import Body, Json, ListOf, TextOr, by_type, chosen_by, of_type
from .conversation import (
    MAX_TOOLS,
    Conversation,
    ConversationFields,
    Effort,
    Function,
    ToolChoice,
    ToolChoiceOf,
    as_turns,
    content_of,
    image_part,
    text_part,
    tool_call,
)
from .generation import GenerationRequest, Served, json_formats
from .responses_writer import ResponsesWriter
from .writer import Writer


class _Text(Body):
    """Text in an item's content."""

    type: str
    text: str
    annotations: list[object] | None = None
    logprobs: list[object] | None = None
    parsed: object = None

    def part(self) -> Json:
        return text_part(self.text)


class _Image(Body):
    """An image in an item's content."""

    type: str
    image_url: str
    detail: str | None = None

    def part(self) -> Json:
        return image_part(self.image_url, self.detail)


def _kind_of_part(value: object) -> str:
    return "<image>" if isinstance(value, dict) and value.get("type") == "input_image" else "<text>"


_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_OnlyText: TypeAlias = Annotated[_Text, of_type(*_TEXT_TYPES)]
_Part: TypeAlias = Annotated[
    Annotated[_Text, Tag("<text>")] | Annotated[_Image, Tag("<image>")],
    chosen_by(_kind_of_part, "text or an image"),
    of_type(*_TEXT_TYPES, "input_image"),
]


class _Item(Body):
    """An entry of `input`, which may have been one of an earlier response's `output`."""

    type: str = "message"
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    """What someone has said."""

    role: Literal["system", "developer", "user", "assistant"]
    content: TextOr[_Part]
    phase: str | None = None

    def plain(self) -> Json:
        return {"role": self.role, "content": content_of(self.content)}


class _Reasoning(_Item):
    """What the model has thought."""

    content: ListOf[_OnlyText] | None = None
    summary: ListOf[_OnlyText] | None = None

    def plain(self) -> Json:
        text = "\n".join(part.text for part in self.content or self.summary or ())
        return {"role": "assistant", "reasoning_content": text}


class _Call(_Item):
    """A call that the model has made."""

    call_id: str
    name: str
    arguments: str
    parsed_arguments: object = None

    def plain(self) -> Json:
        calls = [tool_call(self.call_id, self.name, self.arguments)]
        return {"role": "assistant", "tool_calls": calls}


class _Result(_Item):
    """What a call has returned."""

    call_id: str
    name: str | None = None
    output: TextOr[_Part]

    def plain(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": content_of(self.output)}


_AnyItem: TypeAlias = Annotated[
    Annotated[_Message, Tag("<message>")]
    | Annotated[_Reasoning, Tag("<reasoning>")]
    | Annotated[_Call, Tag("<function_call>")]
    | Annotated[_Result, Tag("<function_call_output>")],
    by_type("message", "reasoning", "function_call", "function_call_output", default="message"),
]


class _Function(Function):
    """An entry of `tools`, or one that `tool_choice` names."""

    type: str


_Tool: TypeAlias = Annotated[_Function, of_type("function")]


class _Subset(Body):
    """A `tool_choice` that allows some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ListOf[_Tool]


class _Format(Body):
    """The field `text.format`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    rules: Json | None = Field(None, alias="schema")


class _TextOptions(Body):
    """The field `text`."""

    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(Body):
    """The field `reasoning`. All of it is returned, so there is nothing to summarise."""

    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None


class ResponsesRequest(GenerationRequest, ConversationFields):
    """The body of /v1/responses."""

    input: TextOr[_AnyItem]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: ListOf[_Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoiceOf[_Tool, _Subset] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _ReasoningOptions | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    text: _TextOptions | None = None
    include: (
        ListOf[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None
    ) = None
    top_logprobs: int | None = None
    metadata: Json | None = None

    def conversation(self) -> Conversation:
        return Conversation(
            as_turns(self._messages()),
            self.tools or (),
            self._tool_choice(),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            thinking_token_budget=self.thinking_token_budget,
        )

    def writer(self, answers: Answers, config: ServingConfig) -> Writer:
        def plain(value: object) -> object:
            if isinstance(value, Body):
                return value.model_dump(by_alias=True, exclude_unset=True)
            return value

        echoed = {
            "instructions": self.instructions,
            "metadata": self.metadata or {},
            "tools": list(map(plain, self.tools or ())),
            "tool_choice": plain(self.tool_choice or "auto"),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": plain(self.reasoning),
            "text": plain(self.text) or {"format": {"type": "text"}},
        }
        echoed = json.loads(json.dumps(echoed), parse_constant=lambda _: None)  # JSON has no NaN
        return ResponsesWriter(answers, echoed, shows_reasoning=self.include_reasoning is not False)

    def _job(self, served: Served) -> Job:
        if not self.input:
            raise ApiError(400, "input is empty", "input")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return self._sampled_job(
            served,
            [self.chat(served.config.protocol)],
            max_tokens=self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
        )

    def _formats(self) -> list[StructuredOutputsParams]:
        wanted = self.text.format if self.text else None
        return json_formats(wanted.type, wanted.rules, "text") if wanted else []

    def _messages(self) -> Iterator[Json]:
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        if isinstance(self.input, str):
            yield {"role": "user", "content": self.input}
        else:
            yield from (item.plain() for item in self.input)

    def _tool_choice(self) -> ToolChoice:
        is_parallel = self.parallel_tool_calls is not False
        match self.tool_choice:
            case _Function(name=name):
                return ToolChoice("required", [name], is_parallel=False)
            case _Subset(mode=mode, tools=tools):
                return ToolChoice(mode, [tool.name for tool in tools], is_parallel)
            case mode:
                return ToolChoice(mode or "auto", is_parallel=is_parallel)
