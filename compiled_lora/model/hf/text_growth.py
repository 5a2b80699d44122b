"""Bounds what a `tokenizer.json` can make of a text, before native code runs its steps."""

import math
from typing import Final

MAX_GROWTH: Final = 1024
"""Real tokenizers stay under 16. Each step multiplies, so a few could fill any memory."""


def check_growth(description: dict[str, object]) -> None:
    """Raise if encoding or decoding could make a text more than `MAX_GROWTH` times as long."""
    for stages in (("normalizer", "pre_tokenizer"), ("decoder",)):
        if math.prod(_growth(description.get(stage)) for stage in stages) > MAX_GROWTH:
            raise ValueError(f"its {stages[0]} could make a text over {MAX_GROWTH:,} times as long")


def _growth(step: object) -> int:
    """The most characters that a step, or a sequence of them, gives for one."""
    match step:
        case {"content": str(text), "pattern": {"String": str(old)}} if old:
            return max(math.ceil(len(text) / len(old)), 1)
        case {"content": str(text), "pattern": _} | {"prepend": str(text)}:
            return len(text) + 1
        case {"type": "ByteLevel"}:
            return 4
        case dict():
            return math.prod(map(_growth, step.values()))
        case list():
            return math.prod(map(_growth, step))
    return 1
