"""A request as every client hands it to the engine, before it is checked or tokenised."""

import os
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple, TypeAlias

from .lora_request import LoRAChoice
from .sampling_params import SamplingParams

Prompt: TypeAlias = str | Mapping[str, object]
"""Text, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""

Conversation: TypeAlias = Sequence[Mapping[str, object]]
"""Messages, each with a role and its content."""

JsonSchema: TypeAlias = Mapping[str, object]

LONG_CONVERSATION: Final = 256
"""In messages. Some real templates, such as Gemma 4's, take time by the square of their number."""


class Chat(NamedTuple):
    """A prompt that is still a conversation, since its adapter may bring a template of its own."""

    messages: Conversation
    template: str | os.PathLike[str] | None
    """Jinja, its file, or the name of one of the tokenizer's templates."""
    template_kwargs: Mapping[str, object]

    @property
    def continues_final_message(self) -> bool:
        return bool(self.template_kwargs.get("continue_final_message"))

    @property
    def is_long(self) -> bool:
        """Whether it may be slow to render, and must not keep short ones waiting."""
        return len(self.messages) > LONG_CONVERSATION


class Request(NamedTuple):
    """One prompt, and how to answer it."""

    request_id: str
    prompt: Prompt | Chat
    params: SamplingParams
    lora_request: LoRAChoice = None
    json_schema: JsonSchema | None = None
