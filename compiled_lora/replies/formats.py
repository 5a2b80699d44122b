"""How each family of models writes its reasoning and its tool calls, as data.

A `field` is one of a response template's, in the form that transformers' response parser reads.
"""

from collections.abc import Mapping
from typing import Final, Literal, NamedTuple, TypeAlias

Field: TypeAlias = Mapping[str, object]

NAME: Final = "\0"
"""Stands for the tool's name in a `CallSyntax`."""
GEMMA_QUOTE: Final = '<|"|>'
GEMMA_KEY: Final = r'[^\s,:"<{}\[\]]+'


class ReasoningFormat(NamedTuple):
    """What a model puts round its reasoning."""

    parser_names: tuple[str, ...]
    """vLLM's."""
    signs: tuple[str, ...]
    """A chat template that has all of these is taken to use it."""
    field: Field
    opening: str
    closing: str
    answer_opening: str = ""
    """What content starts with, if anything does."""
    framing: tuple[str, ...] = ()
    """Patterns that are no part of the content."""


class CallSyntax(NamedTuple):
    """How calls are written, for a grammar to force and for a history to show.

    They are an opening, and then a head, arguments and a tail for each, with separators.
    """

    openings: tuple[str, ...]
    """Any will do. The first is the usual one."""
    head: str
    tail: str = ""
    separator: str | None = None
    """None if a reply has only one call."""
    is_list: bool = False
    """Whether they are in square brackets."""
    arguments: Literal["json", "xml", "gemma"] = "json"
    other_heads: tuple[str, ...] = ()
    sign: str = ""
    """If the opening may be empty, the pattern by which a call is told from content."""


class ToolFormat(NamedTuple):
    """How a model calls tools. `parser_names` and `signs` are as for reasoning."""

    parser_names: tuple[str, ...]
    signs: tuple[str, ...]
    field: Field
    syntax: CallSyntax | None
    end: str = ""
    """If arguments may hold the closing tag, a pattern for the place where a call really ends.
    The field's `close_pattern` then only takes the tag off."""
    endings: tuple[str, ...] = ()
    """Tokens that end a reply with calls, which a generation config may not list."""
    id_length: int | None = None
    """If its templates insist that a call's id be so many letters and digits."""


def _at_the_start(opening: str, closing: str) -> Field:
    """Later on, the same tag is the content's own."""
    return {"open_pattern": r"\A\s*" + opening.replace("[", r"\["), "close": closing}


REASONING_FORMATS: Final = (
    ReasoningFormat(
        parser_names=("openai_gptoss",),
        signs=("<|channel|>analysis",),
        field={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        opening="<|channel|>analysis<|message|>",
        closing="<|end|><|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        framing=(
            r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|> ?\w{1,16})?<\|message\|>",
            r"<\|start\|>assistant",
            r"<\|end\|>",
        ),
    ),
    ReasoningFormat(
        parser_names=("gemma4",),
        signs=("<|channel>", "<channel|>"),
        field={"open": "<|channel>thought\n", "close": "<channel|>"},
        opening="<|channel>thought\n",
        closing="<channel|>",
    ),
    ReasoningFormat(
        parser_names=("mistral",),
        signs=("[THINK]",),
        field=_at_the_start("[THINK]", "[/THINK]"),
        opening="[THINK]",
        closing="[/THINK]",
    ),
    ReasoningFormat(
        parser_names=("qwen3", "deepseek_r1"),
        signs=("think>",),
        field=_at_the_start("<think>", "</think>"),
        opening="<think>",
        closing="</think>",
    ),
)

_NAMED: Final = {"function": {"name": "{name}", "arguments": "{content}"}}
"""The `transform` of a field whose opening has the name."""
_JSON_HEAD: Final = f'{{"name": "{NAME}", "arguments": '
_LLAMA_HEAD: Final = f'"name": "{NAME}", "parameters": '
_LLAMA_SIGN: Final = r'\s{0,8}\{\s{0,8}(?:"name"|"type": ?"function")'


def _json_list(*openings: str) -> CallSyntax:
    return CallSyntax(openings, _JSON_HEAD, tail="}", separator=", ", is_list=True)


TOOL_FORMATS: Final = (
    ToolFormat(
        parser_names=("openai",),
        signs=("<|channel|>commentary",),
        field={
            "open_pattern": r"(?:<\|channel\|>\w{1,16})? to=functions\.(?P<name>[^\s<]{1,128}+)"
            r"(?:[^<]|<\|channel\|>|<\|constrain\|>){0,64}<\|message\|>",
            "close_pattern": r"(?<=\})<\|(?:call|end)\|>",
            "content": "json",
            "transform": _NAMED,
        },
        syntax=CallSyntax(
            ("<|channel|>commentary to=functions.",), f"{NAME} <|constrain|>json<|message|>"
        ),
        endings=("<|call|>",),
    ),
    ToolFormat(
        parser_names=("gemma4",),
        signs=("<|tool_call>call:",),
        field={
            "open_pattern": r"<\|tool_call>call:(?P<name>[^{<]{1,128})(?=\{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE] * 2]},
            "transform": _NAMED,
        },
        syntax=CallSyntax(
            ("<|tool_call>",), f"call:{NAME}", "<tool_call|>", "<|tool_call>", arguments="gemma"
        ),
        endings=("<|tool_response>",),
    ),
    ToolFormat(
        parser_names=("qwen3_xml", "qwen3_coder"),
        signs=("<tool_call>", "<function="),
        field={
            "open_pattern": r"<tool_call>\s{0,8}<function=(?P<name>[^>\n]{1,128})>",
            "close_pattern": r"</function>\s*(?:</tool_call>)?\Z",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)"
                r"\n?(?:</parameter>(?=\s*(?:<parameter=|\Z))|\Z)"
            },
            "transform": _NAMED,
        },
        syntax=CallSyntax(
            ("<tool_call>",),
            head=f"\n<function={NAME}>\n",
            tail="</function>\n</tool_call>",
            separator="\n<tool_call>",
            arguments="xml",
        ),
        # With the lookahead outside, `regex` would take a whole call for a partial match.
        end=r"(?<=</function>\s{0,8}(?:</tool_call>|(?=<tool_call>|<function=)))",
    ),
    ToolFormat(
        parser_names=("hermes", "granite4"),
        signs=("<tool_call>", '"arguments": '),
        field={"open": "<tool_call>", "close_pattern": r"</tool_call>\Z", "content": "json"},
        syntax=CallSyntax(("<tool_call>",), f"\n{_JSON_HEAD}", "}\n</tool_call>", "\n<tool_call>"),
        end=r"(?<=[]}\n]\s{0,8}</tool_call>)",
    ),
    ToolFormat(
        parser_names=("mistral",),
        signs=("[TOOL_CALLS]", "[ARGS]"),
        field={
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]{1,128})(?:\[CALL_ID\]\w{0,64})?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        },
        syntax=CallSyntax(("[TOOL_CALLS]",), f"{NAME}[ARGS]", separator="[TOOL_CALLS]"),
        id_length=9,
    ),
    ToolFormat(
        parser_names=("mistral",),
        signs=("[TOOL_CALLS]",),
        field={"open": "[TOOL_CALLS]", "content": "json"},
        syntax=_json_list("[TOOL_CALLS]"),
        id_length=9,
    ),
    ToolFormat(
        parser_names=("llama3_json", "llama4_json"),
        signs=("ipython", '"parameters": '),
        field={
            "open_pattern": rf"<\|python_tag\|>|(?:\A|;)(?={_LLAMA_SIGN})",
            "close_pattern": rf"(?=;{_LLAMA_SIGN})",
            "content": "json",
        },
        syntax=CallSyntax(
            ("", "<|python_tag|>"),
            head="{" + _LLAMA_HEAD,
            tail="}",
            other_heads=('{"type": "function", ' + _LLAMA_HEAD,),
            sign=_LLAMA_SIGN,
        ),
        endings=("<|eom_id|>",),
    ),
    ToolFormat(
        parser_names=("granite",),
        signs=("<|start_of_role|>", "tools"),
        # Granite 3.1 writes the second, although its prompt asks for the first.
        field={"open": ["<|tool_call|>", "<tool_call>"], "content": "json"},
        syntax=_json_list("<|tool_call|>", "<tool_call>"),
    ),
)
"""Where a template has the signs of two, the earlier is meant."""

PLAIN_JSON: Final = ToolFormat(
    parser_names=(),
    signs=(),
    field={"open_pattern": r'(?=\[\{"name": )', "content": "json"},
    syntax=_json_list(""),
)
"""For a call that is forced on a model whose own syntax we do not know."""
