"""The body of Anthropic's /v1/messages."""

from collections.abc import Iterator
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, Tag

from ...api.structured_outputs import StructuredOutputsParams
from ..answers import Answers
from ..config import ServingConfig
from ..messages import ApiError, Job
from .anthropic_writer import MessagesWriter
from .body import Body, Json, ListOf, TextOr, by_type, of_type
from .conversation import (
    MAX_TOOLS,
    Conversation,
    ConversationFields,
    Effort,
    Function,
    ToolChoice,
    as_turns,
    content_of,
    image_part,
    text_part,
    tool_call,
)
from .generation import GenerationRequest, Served, Stops, json_formats
from .writer import Writer

_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code starts its system prompt with one that varies, so no prefix would ever be cached."""


class _Text(Body):
    """A block of text."""

    type: str
    text: str
    citations: list[object] | None = None
    parsed_output: object = None

    def part(self) -> Json:
        return text_part(self.text)


class _InlineSource(Body):
    """An image's bytes."""

    type: str
    media_type: str = Field(max_length=100)
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(Body):
    """An image's address."""

    type: str
    url: str


class _Image(Body):
    """A block with an image."""

    type: str
    source: Annotated[
        Annotated[_InlineSource, Tag("<base64>")] | Annotated[_UrlSource, Tag("<url>")],
        by_type("base64", "url"),
    ]

    def part(self) -> Json:
        return image_part(self.source.url)


_OnlyText: TypeAlias = Annotated[_Text, of_type("text")]
_TextOrImage: TypeAlias = Annotated[
    Annotated[_Text, Tag("<text>")] | Annotated[_Image, Tag("<image>")], by_type("text", "image")
]


class _Thinking(Body):
    """What the model has thought."""

    type: str
    thinking: str
    signature: str | None = None


class _RedactedThinking(Body):
    """What another model has thought, which only its own server can read."""

    type: str
    data: str


class _ToolUse(Body):
    """A call that the model has made."""

    type: str
    id: str
    name: str
    input: Json
    caller: object = None


class _ToolResult(Body):
    """What a call has returned."""

    type: str
    tool_use_id: str
    content: TextOr[_TextOrImage] | None = None
    is_error: bool | None = None


_Block: TypeAlias = Annotated[
    Annotated[_Text, Tag("<text>")]
    | Annotated[_Image, Tag("<image>")]
    | Annotated[_Thinking, Tag("<thinking>")]
    | Annotated[_RedactedThinking, Tag("<redacted_thinking>")]
    | Annotated[_ToolUse, Tag("<tool_use>")]
    | Annotated[_ToolResult, Tag("<tool_result>")],
    by_type("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class _Message(Body):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: TextOr[_Block]

    def plain(self) -> Iterator[Json]:
        """A message for each result, and then those of the speaker's own."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        for block in self.content:
            match block:
                case _ToolResult(tool_use_id=call_id, content=content):
                    result = {"tool_call_id": call_id, "content": content_of(content or "")}
                    failure = {"is_error": True} if block.is_error else {}
                    yield {"role": "tool", **result, **failure}
                case _Thinking(thinking=text):
                    yield {"role": "assistant", "reasoning_content": text}
                case _ToolUse(id=call_id, name=name, input=arguments):
                    yield {"role": "assistant", "tool_calls": [tool_call(call_id, name, arguments)]}
        if own := [block for block in self.content if isinstance(block, _Text | _Image)]:
            yield {"role": self.role, "content": content_of(own)}


class _Function(Function):
    """An entry of `tools`."""

    type: str | None = None
    parameters: Json = Field(alias="input_schema")
    eager_input_streaming: bool | None = None


class _ToolChoice(Body):
    """The field `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def plain(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name or ""], is_parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, is_parallel=not self.disable_parallel_tool_use)


class _ThinkingOptions(Body):
    """The field `thinking`."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted", "updates"] | None = None


class _Format(Body):
    """The field `output_config.format`."""

    type: Literal["json_schema"] = "json_schema"
    rules: Json = Field(alias="schema")


class _OutputConfig(Body):
    """The field `output_config`."""

    effort: Effort | None = None
    format: _Format | None = None


class MessagesFields(ConversationFields):
    """A conversation as Anthropic's routes spell it."""

    messages: ListOf[_Message] = Field(min_length=1)
    system: TextOr[_OnlyText] | None = None
    tools: ListOf[Annotated[_Function, of_type("custom", default="custom")]] | None = Field(
        None, max_length=MAX_TOOLS
    )
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig | None = None

    def conversation(self) -> Conversation:
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not block.text.startswith(_BILLING_HEADER)]
        pieces: list[Json] = [{"role": "system", "content": content_of(system)}] if system else []
        messages = as_turns(pieces + [each for given in self.messages for each in given.plain()])
        if not messages:
            raise ApiError(400, "the messages have no content", "messages")
        return Conversation(
            messages,
            self.tools or (),
            self.tool_choice.plain() if self.tool_choice else ToolChoice(),
            variables={
                "continue_final_message": messages[-1]["role"] == "assistant" or None,
                "enable_thinking": self.thinking and self.thinking.type != "disabled",
            },
            reasoning_effort=self.output_config.effort if self.output_config else None,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
        )


class MessagesRequest(GenerationRequest, MessagesFields):
    """The body of /v1/messages."""

    max_tokens: int
    stop_sequences: Stops | None = None

    def writer(self, answers: Answers, config: ServingConfig) -> Writer:
        is_omitted = self.thinking is not None and self.thinking.display == "omitted"
        return MessagesWriter(answers, shows_reasoning=not is_omitted)

    def _job(self, served: Served) -> Job:
        if self.stop and self.stop_sequences:
            raise ApiError(400, "give stop_sequences or stop, and not both", "stop")
        chat = self.chat(served.config.protocol)
        stop = self.stop_sequences or self.stop
        return self._sampled_job(served, [chat], max_tokens=self.max_tokens, stop=stop)

    def _formats(self) -> list[StructuredOutputsParams]:
        wanted = self.output_config.format if self.output_config else None
        return json_formats(wanted.type, wanted.rules, "output_config") if wanted else []
