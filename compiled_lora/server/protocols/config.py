"""The server's defaults for what a request leaves unsaid, and its limits on what one may ask."""

from collections.abc import Mapping
from typing import NamedTuple


class ProtocolConfig(NamedTuple):
    """How requests are read, and responses written."""

    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, object] = {}
    trust_request_chat_template: bool = False
    tool_call_parser: str | None = None
    """None or "auto" to go by the template."""
    reasoning_parser: str | None = None
    """Likewise, but with None a plain chat keeps any tags of its reasoning in its content."""
    exclude_tools_when_tool_choice_none: bool = False
    max_logprobs: int = 20
    return_tokens_as_token_ids: bool = False
    force_include_usage: bool = False
