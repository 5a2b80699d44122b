"""A request as every client hands it to the engine, before it is checked or tokenised."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, Literal, NamedTuple, TypeAlias, TypeGuard

from .lora_request import LoRAChoice
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams
from .structured_outputs import JsonSchema

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, object]
"""Text, token ids, or a dict with `prompt` or `prompt_token_ids`.

The dict may also have `cache_salt`, and `multi_modal_data` with an `image` or a list of them.
"""

Conversation: TypeAlias = Sequence[Mapping[str, object]]
"""Messages, each with a role and its content."""

LONG_CONVERSATION: Final = 256
"""In messages. Some real templates, such as Gemma 4's, take time by the square of their number."""


IMAGE_TYPES: Final = ("image_url", "image_pil", "image")
"""Of a content part: OpenAI's, vLLM's and transformers'. Each is the name of its field too."""


def is_image(part: object) -> TypeGuard[Mapping[str, object]]:
    """Whether a part of a message's content is an image."""
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def image_parts(messages: Conversation) -> Iterator[Mapping[str, object]]:
    """The parts of a conversation that are images, in order."""
    for content in (message.get("content") for message in messages):
        yield from filter(is_image, content if isinstance(content, list | tuple) else [content])


class Tool(NamedTuple):
    """A function that a reply may call."""

    name: str
    parameters: JsonSchema
    is_strict: bool = False
    """Whether its arguments are held to that schema even if the call is not forced."""


class ReplyOptions(NamedTuple):
    """Asks for a chat's reply to be split into reasoning, content and tool calls."""

    tools: Sequence[Tool] = ()
    """Those that it may call. The template is told of them, and perhaps others, separately."""
    is_call_forced: bool = False
    allows_parallel_calls: bool = True
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    """None leaves reasoning in the content, if its tags are ordinary text."""
    thinking_token_budget: int | None = None
    has_other_tools: bool = False
    """Whether the prompt shows tools that it may not call."""

    @property
    def holds_calls(self) -> bool:
        """Whether calls are written under a grammar."""
        is_strict = any(tool.is_strict for tool in self.tools)
        return self.is_call_forced or is_strict or self.has_other_tools


class Chat(NamedTuple):
    """A prompt that is still a conversation, since its adapter may bring a template of its own."""

    messages: Conversation
    template: str | os.PathLike[str] | None
    """Jinja, its file, or the name of one of the tokenizer's templates."""
    template_kwargs: Mapping[str, object]
    reply: ReplyOptions | None = None

    @property
    def continues_final_message(self) -> bool:
        return bool(self.template_kwargs.get("continue_final_message"))

    @property
    def has_images(self) -> bool:
        return any(image_parts(self.messages))

    @property
    def is_long(self) -> bool:
        """Whether it may be slow to render, and must not keep short ones waiting."""
        return len(self.messages) > LONG_CONVERSATION


class PromptOptions(NamedTuple):
    """How a prompt becomes tokens, and with whom it may share their cache."""

    add_special_tokens: bool | None = None
    """By default, for text and not for a chat, whose template writes them."""
    truncate_prompt_tokens: int | None = None
    """How many to keep; -1 for as many as leave room for `max_tokens`."""
    truncation_side: Literal["left", "right"] | None = None
    """Where tokens are dropped: by default on the left."""
    cache_salt: str | None = None


class Request(NamedTuple):
    """One prompt, and how to answer it or pool it."""

    request_id: str
    prompt: Prompt | Chat
    params: SamplingParams | PoolingParams
    lora_request: LoRAChoice = None
    options: PromptOptions = PromptOptions()
    priority: int = 0
    """Lower goes first."""
