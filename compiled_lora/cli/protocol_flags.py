"""The flags that say how requests are read: chat templates, tools, reasoning and limits."""

import argparse
import functools

from ..api.chat_template import read_chat_template
from ..api.parser_names import AUTO, REASONING_PARSERS, TOOL_CALL_PARSERS
from ..errors import ConfigError, quote
from ..server.protocols.config import ProtocolConfig
from ..utils.checks import Checker
from .flags import add_switch
from .values import json_argument

_check = Checker(ConfigError)


def add_protocol_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chats and responses").add_argument
    switch = functools.partial(add_switch, add)
    add("--chat-template", metavar="FILE", help="A Jinja file, or its text, for every chat.")
    add(
        "--default-chat-template-kwargs",
        type=json_argument,
        metavar="JSON",
        help="The template's variables, where a request does not set them.",
    )
    switch("--trust-request-chat-template", "Let a request bring its own chat_template.")
    switch("--enable-auto-tool-choice", "Tools need no flag. This implies --reasoning-parser auto.")
    for flag, names in (("tool-call", TOOL_CALL_PARSERS), ("reasoning", REASONING_PARSERS)):
        text = f"Default: found from the chat template. One of {', '.join(names)}."
        add(f"--{flag}-parser", metavar="NAME", help=text)
    switch("--exclude-tools-when-tool-choice-none", "Then leave the tools out of the prompt.")
    add("--max-logprobs", type=int, default=20, metavar="N", help="Default: 20. -1 is no limit.")
    switch("--return-tokens-as-token-ids", "Name tokens as token_id:N in log-probabilities.")
    switch("--enable-force-include-usage", "Put usage into every event of every stream.")


def protocol_config(options: argparse.Namespace) -> ProtocolConfig:
    for flag, name, names in (
        ("--tool-call-parser", options.tool_call_parser, TOOL_CALL_PARSERS),
        ("--reasoning-parser", options.reasoning_parser, REASONING_PARSERS),
    ):
        if name and name not in names:
            raise ConfigError(f"{flag} {quote(name)} is not supported: use {', '.join(names)}")
    variables = options.default_chat_template_kwargs
    if not isinstance(variables, dict | None):
        raise ConfigError("--default-chat-template-kwargs must be a JSON object")
    _check.integer("--max-logprobs", options.max_logprobs, -1)
    template = options.chat_template
    parses = options.enable_auto_tool_choice or options.tool_call_parser
    return ProtocolConfig(
        chat_template=None if template is None else read_chat_template(template, ConfigError),
        chat_template_kwargs=variables or {},
        trust_request_chat_template=options.trust_request_chat_template,
        tool_call_parser=options.tool_call_parser or None,
        reasoning_parser=options.reasoning_parser or (AUTO if parses else None),
        exclude_tools_when_tool_choice_none=options.exclude_tools_when_tool_choice_none,
        max_logprobs=options.max_logprobs,
        return_tokens_as_token_ids=options.return_tokens_as_token_ids,
        force_include_usage=options.enable_force_include_usage,
    )
