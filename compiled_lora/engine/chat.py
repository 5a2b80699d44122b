"""Turns a conversation into a prompt's text, the same way for Python and for HTTP."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

import jinja2

from ..api.chat_template import read_chat_template
from ..api.request import IMAGE_TYPES, Chat, image_parts, is_image
from ..api.vllm_options import accepts_field
from ..errors import RequestError, quote, shorten
from ..model.hf import chat_template
from ..model.hf.chat_template import Message, Part, Parts, TemplateCall
from ..model.hf.tokenizer import Tokenizer
from ..replies.history import adapt_history
from ..replies.recognition import Formats, ReplyFormat
from ..utils.checks import Checker
from ..utils.sandbox import Sandbox, SandboxError
from .images import ImageReader, NoImages

MAX_TEMPLATE_CHARACTERS: Final = 2**20
MAX_SECONDS: Final = 5
MAX_SECONDS_IF_LONG: Final = 60

_check = Checker(RequestError)


class RenderedChat(NamedTuple):
    """A conversation as a prompt."""

    text: str
    """With its special tokens written out."""
    reply: ReplyFormat | None
    """If the reply is to be parsed."""
    images: Sequence[object] = ()
    """As they were given. The text has a placeholder for each."""


class ChatRenderer:
    """Checks conversations, and runs their templates in a sandbox. Safe on any thread."""

    def __init__(self, images: ImageReader | NoImages) -> None:
        self._images = images
        self.sandbox = Sandbox(chat_template.render)

    def render(
        self, chat: Chat, tokenizer: Tokenizer, *, has_own_template: bool = False
    ) -> RenderedChat:
        """Make a chat's prompt. With `has_own_template`, the tokenizer's is an adapter's."""
        chat = chat._replace(messages=list(map(_with_listed_content, chat.messages)))
        placeholder = None
        templates = tokenizer.chat_template
        if num_images := sum(1 for _ in image_parts(chat.messages)):
            processor = self._images.for_count(num_images, "messages").processor
            placeholder = processor.placeholder
            if not has_own_template:  # the tokenizer's may know nothing of images
                templates = processor.chat_template or templates
        template = _choose_template(chat, templates)
        if len(template) > MAX_TEMPLATE_CHARACTERS:
            message = f"a chat template may have {MAX_TEMPLATE_CHARACTERS:,} characters"
            raise RequestError(f"{message}, not {len(template):,}", "chat_template")
        formats = Formats(
            template, tokenizer, is_adapters_own=has_own_template and not chat.template
        )
        calls = formats.of_calls(chat.reply.tool_call_parser if chat.reply else None)
        history = adapt_history(chat.messages, template, calls)
        images = list(map(_image_of, image_parts(history)))
        text = self._apply(template, chat._replace(messages=history), tokenizer, placeholder)
        return RenderedChat(text, chat.reply and formats.of_reply(chat, chat.reply, text), images)

    def _apply(
        self, template: str, chat: Chat, tokenizer: Tokenizer, placeholder: str | None
    ) -> str:
        variables = tokenizer.special_tokens_map | _variables(chat)
        messages = [_normalized(message, template) for message in chat.messages]
        call = TemplateCall(template, messages, variables, placeholder)
        try:
            if chat_template.has_own_rendering(tokenizer):  # which needs the whole tokenizer
                return chat_template.render(call, tokenizer)
            return self.sandbox.call(
                call,
                program=(template, chat.is_long),
                max_seconds=MAX_SECONDS_IF_LONG if chat.is_long else MAX_SECONDS,
            )
        except (SandboxError, jinja2.TemplateError, TypeError, ValueError) as error:
            message = f"the chat template refused the messages: {shorten(str(error))}"
            raise RequestError(message, "messages") from error


def _variables(chat: Chat) -> dict[str, object]:
    if unusable := chat.template_kwargs.keys() & chat_template.RESERVED_VARIABLES:
        message = f"chat_template_kwargs may not set {', '.join(sorted(unusable))}"
        raise RequestError(message, "chat_template_kwargs")
    variables = dict(chat.template_kwargs)
    variables.setdefault("add_generation_prompt", not chat.continues_final_message)
    if isinstance(tools := variables.get("tools"), list | tuple):
        try:
            variables["tools"] = list(map(chat_template.describe_tool, tools))
        except Exception as error:  # transformers' errors here have no narrower base
            message = f"a tool cannot be described: {shorten(str(error))}"
            raise RequestError(message, "chat_template_kwargs") from error
    return variables


def _choose_template(chat: Chat, own: str | dict[str, str] | None) -> str:
    """The request's own template, or else the one of the model's that it names or implies."""
    named: Mapping[str, str] = own if isinstance(own, dict) else {"default": own} if own else {}
    if not isinstance(chat.template, str | os.PathLike | None):
        message = f"chat_template must be Jinja, a file or a name, not {quote(chat.template)}"
        raise RequestError(message, "chat_template")
    if chat.template:
        return named.get(str(chat.template)) or read_chat_template(chat.template, RequestError)
    if chat.template_kwargs.get("tools") is not None and "tool_use" in named:
        return named["tool_use"]
    if "default" not in named:
        found = f"no default among {quote(sorted(named))}" if named else "no chat template"
        message = f"the model has {found}: pass chat_template (--chat-template)"
        raise RequestError(message, "chat_template")
    return named["default"]


def _with_listed_content(message: Message) -> Message:
    """Parts may come in an array, as from a data frame, or from a generator."""
    content = message.get("content")
    is_plain = isinstance(content, str | bytes | Mapping | list | tuple)
    if is_plain or not isinstance(content, Iterable):
        return message
    return {**message, "content": _check.items("messages[].content", content, "a list of parts")}


def _normalized(message: Message, template: str) -> Message:
    if not isinstance(role := message["role"], str):
        raise RequestError(f"a message's role must be text, not {quote(role)}", "messages")
    if role == "developer" and role not in template:  # OpenAI's newer name for it
        role = "system"
    normalized = {**message, "role": role}
    content = message.get("content")
    is_tools_data = role in ("tool", "ipython") and not _has_parts(content)
    if content is not None and not is_tools_data:
        normalized["content"] = _normalized_content(content, template)
    return normalized


def _has_parts(content: object) -> bool:
    items = content if isinstance(content, list | tuple) else ()
    return any(isinstance(item, Mapping) and "type" in item for item in items)


def _normalized_content(content: object, template: str) -> object:
    """Content as text or `Parts`, since a template would drop other forms or print a repr."""
    match content:
        case {"type": "text", "text": str()} | {"type": "image_url" | "image_pil" | "image"}:
            content = [content]
        case str() | Mapping():  # some templates define structured content of their own
            return content
    if not isinstance(content, Iterable):  # such as a number from a dataset's column
        return str(content)
    parts = _check.items("messages[].content", content, "text, or a list of parts")
    return Parts(_normalized_part(part, template) for part in parts) or ""


def _image_of(part: Part) -> object:
    """The image in a part, by OpenAI's spelling, by vLLM's or by transformers'."""
    fields = {name: value for name, value in part.items() if name != "type"}
    if isinstance(inner := fields.get("image_url"), Mapping):
        fields |= {**inner, "image_url": None}
    given = [name for name, value in fields.items() if value is not None]
    names = [name for name in given if name in (*IMAGE_TYPES, "url")]
    if others := [n for n in given if n not in names and not accepts_field(n, fields[n])]:
        raise RequestError(f"an image part's field {quote(others[0])} is not supported", "messages")
    if len(names) != 1:
        expected = "{'type': 'image_url', 'image_url': {'url': URL}}"
        raise RequestError(f"an image part must hold one image, as in {expected}", "messages")
    return fields[names[0]]


def _normalized_part(part: object, template: str) -> Part:
    if is_image(part):
        return chat_template.IMAGE
    match part:
        case {"type": "text", "text": str(text), **others}:
            given = {str(name): value for name, value in others.items() if value is not None}
            if unread := [name for name in given if name not in template]:
                problem = (
                    f"a text part's field {quote(unread[0])} is not one that the template reads"
                )
                raise RequestError(problem, "messages")
            return {"type": "text", "text": text, **given}
        case {"type": str(kind)} if kind != "text":
            problem = f"content of type {quote(kind)} is not supported: only text and images are"
            raise RequestError(problem, "messages")
    expected = "{'type': 'text', 'text': TEXT}"
    raise RequestError(f"a content part must be {expected}, not {quote(part)}", "messages")
