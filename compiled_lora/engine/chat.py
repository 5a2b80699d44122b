"""Turns a conversation into a prompt's text, through its tokenizer's chat template."""

import inspect
from typing import Any

from jinja2 import TemplateError

from ..api.request import Chat
from ..errors import RequestError
from ..model.hf.tokenizer import Tokenizer

_FOR_THE_TEMPLATE = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
"""`apply_chat_template` keeps its other arguments to itself."""


def render_chat(chat: Chat, tokenizer: Tokenizer) -> str:
    """The text of a conversation, with its special tokens written out."""
    if not (chat.template or tokenizer.chat_template):
        message = "the model has no chat template: pass chat_template (--chat-template)"
        raise RequestError(message, "chat_template")
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
    if unusable := chat.template_kwargs.keys() & (reserved - _FOR_THE_TEMPLATE):
        message = f"chat_template_kwargs may not set {', '.join(sorted(unusable))}"
        raise RequestError(message, "chat_template_kwargs")
    options: dict[str, Any] = dict(chat.template_kwargs)
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    try:
        template = tokenizer.get_chat_template(chat.template, options.get("tools"))
        messages: list[Any] = list(chat.messages)
        if "developer" not in template:  # OpenAI's newer name for the system role
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **options
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise RequestError(
            f"the chat template refused the messages: {error}", "messages"
        ) from error
    return str(text)
