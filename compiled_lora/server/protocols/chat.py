"""OpenAI's /v1/chat/completions."""

from collections import Counter
from typing import Literal

from pydantic import Field

from ...api.vllm_options import accepts_field
from ...replies.parts import Content, Reasoning, ToolCall
from ..answers import AnswerEvent, Answers
from ..config import ServingConfig
from ..messages import ApiError, Job
from .body import Body, Json, ListOf, TextOr
from .choices import ChoicesRequest, ChoicesWriter
from .config import ProtocolConfig
from .conversation import (
    MAX_TOOLS,
    Conversation,
    ConversationFields,
    Effort,
    Function,
    ToolChoice,
    ToolChoiceOf,
    tool_call,
)
from .generation import Served
from .writer import Writer, token_logprobs


class _CalledFunction(Body):
    """The field `function` of a call."""

    name: str
    arguments: str | Json | None = None
    parsed_arguments: object = None
    """The `openai` client's own copy."""


class _Call(Body):
    """An entry of `tool_calls`."""

    id: str = ""
    type: Literal["function"] | None = None
    index: int | None = None
    function: _CalledFunction


class ChatMessage(Body):
    """An entry of `messages`."""

    role: str
    content: TextOr[Json] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: ListOf[_Call] | None = None
    tool_call_id: str | None = None
    annotations: list[object] | None = None
    parsed: object = None
    """The `openai` client's own copy of the content."""

    def plain(self) -> Json:
        """The message as the engine takes it, which is where its parts are checked."""
        content = self.content
        if content is None and self.role != "assistant":
            raise ApiError(400, "a message's content must be text or a list of parts", "messages")
        if isinstance(content, list):
            content = [{k: v for k, v in p.items() if not accepts_field(k, v)} for p in content]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning or self.reasoning_content,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                tool_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or ()
            ],
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": "" if content is None else content, **given}


class _Tool(Body):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class _AllowedTools(Body):
    """The field `tool_choice.allowed_tools`."""

    mode: Literal["auto", "required"]
    tools: ListOf[_Tool]


class _Subset(Body):
    """A `tool_choice` that allows some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class ChatFields(ConversationFields):
    """A conversation as chat completions spell it."""

    messages: ListOf[ChatMessage] = Field(min_length=1)
    tools: ListOf[_Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoiceOf[_Tool, _Subset] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self) -> Conversation:
        signs = (self.reasoning_effort, self.include_reasoning, self.thinking_token_budget)
        return Conversation(
            [message.plain() for message in self.messages],
            [tool.function for tool in self.tools or ()],
            self._tool_choice(),
            self.model_dump(include={"add_generation_prompt", "continue_final_message"}),
            self.reasoning_effort,
            self.thinking_token_budget,
            knows_reasoning=bool(self.tools) or any(sign is not None for sign in signs),
        )

    def _tool_choice(self) -> ToolChoice:
        is_parallel = self.parallel_tool_calls is not False
        match self.tool_choice:
            case _Tool(function=function):
                return ToolChoice("required", [function.name], is_parallel=False)
            case _Subset(allowed_tools=allowed):
                return ToolChoice(
                    allowed.mode, [t.function.name for t in allowed.tools], is_parallel
                )
            case mode:
                return ToolChoice(mode or "auto", is_parallel=is_parallel)


class ChatCompletionRequest(ChoicesRequest, ChatFields):
    """The body of /v1/chat/completions."""

    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def conversation(self) -> Conversation:
        own = super().conversation()
        is_held = bool(self.structured_outputs or self._guided())
        return own._replace(knows_reasoning=own.knows_reasoning or is_held)

    def writer(self, answers: Answers, config: ServingConfig) -> Writer:
        return _ChatWriter(self, answers, config.protocol)

    def _job(self, served: Served) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        chat = self.chat(served.config.protocol)
        if self.skip_special_tokens is False and chat.reply and not chat.reply.reasoning_parser:
            chat = chat._replace(reply=None)  # the client reads the model's markers itself
        max_tokens = self.max_completion_tokens
        return self._sampled_job(
            served,
            [chat],
            max_tokens=self.max_tokens if max_tokens is None else max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )


class _ChatWriter(ChoicesWriter):
    """Writes a message, or what it has gained."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: ChatCompletionRequest, answers: Answers, config: ProtocolConfig
    ) -> None:
        super().__init__(request, answers, config)
        self._shows_reasoning = request.include_reasoning is not False
        self._num_calls: Counter[int] = Counter()
        """By choice."""

    def _beside_choices(self, event: AnswerEvent) -> Json:
        return self._about_the_prompt(event) if self._job.stream or not event.choice else {}

    def _content(self, event: AnswerEvent) -> Json:
        logprobs = None
        if (num_top := self._job.params.logprobs) is not None:
            num_top = None if num_top == -1 else num_top
            entries = [
                token_logprobs(token, num_top, as_ids=self._names_tokens_by_id)
                for token in event.delta.logprobs
            ]
            logprobs = {"content": entries, "refusal": None}
        return {
            "delta" if self._job.stream else "message": self._message(event),
            "logprobs": logprobs,
        }

    def _message(self, event: AnswerEvent) -> Json:
        content = reasoning = ""
        calls = []
        for part in event.parts:
            match part:
                case Content(text):
                    content += text
                case Reasoning(text) if self._shows_reasoning:
                    reasoning += text
                case ToolCall():
                    place = {"index": self._num_calls[event.choice]} if self._job.stream else {}
                    calls.append(tool_call(*part) | place)
                    self._num_calls[event.choice] += 1
        message: Json = {"content": None if calls and not content else content}
        if event.is_first:
            message |= {"role": "assistant", "refusal": None}
        if reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = calls
        return message
