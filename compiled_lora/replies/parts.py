"""What a reply is made of."""

from typing import NamedTuple, TypeAlias


class Reasoning(NamedTuple):
    """Some more of a reply's reasoning."""

    text: str


class Content(NamedTuple):
    """Some more of what it says."""

    text: str


class ToolCall(NamedTuple):
    """A whole call."""

    id: str
    name: str
    arguments: str
    """A JSON object."""


Part: TypeAlias = Reasoning | Content | ToolCall
