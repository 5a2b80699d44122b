"""Reads a chat template that a user has given as text or as a file."""

import os
from pathlib import Path

from ..errors import UserError, quote


def read_chat_template(given: str | os.PathLike[str], error: type[UserError]) -> str:
    """The Jinja that is given, or that the file at this path holds. Raises `error` otherwise."""
    if isinstance(given, str) and is_jinja(given):
        return given.removeprefix("\ufeff")
    name = f"the chat template {quote(os.fspath(given))}"
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        message = f"{name} is neither Jinja nor a readable file: {reason}"
        raise error(message, "chat_template") from None
    if not is_jinja(text):
        raise error(f"{name} holds no Jinja", "chat_template")
    return text


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
