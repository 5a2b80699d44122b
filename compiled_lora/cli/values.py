"""Reads the values of flags, as vLLM does."""

import argparse
import contextlib
import re
from fractions import Fraction
from pathlib import Path

from ..errors import quote
from ..images.sources import MAX_IMAGE_BYTES
from ..utils.strict_json import parse_json

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?(?=[kmgt])|\d+)(?P<unit>[kmgtKMGT])")


def json_argument(text: str) -> object:
    try:
        return parse_json(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None


def size_argument(text: str) -> int | str:
    """An integer or a size. "auto" passes too, for the setting to take or refuse."""
    if text.lower() == "auto":
        return "auto"
    if match := _SIZE.fullmatch(text.strip()):
        unit = match["unit"]
        power = "kmgt".index(unit.lower()) + 1
        return int(Fraction(match["number"]) * (1000 if unit.islower() else 1024) ** power)
    try:
        return int(text)
    except ValueError:
        message = f"{quote(text)} is not an integer, or a size such as 1.5k (1,500) or 2K (2,048)"
        raise argparse.ArgumentTypeError(message) from None


def any_argument(text: str) -> object:
    """A value whose type we do not know: JSON or a size if it reads as one, and otherwise text."""
    if text == "None":
        return None
    for read in (json_argument, size_argument):
        with contextlib.suppress(argparse.ArgumentTypeError):
            return read(text)
    return text


def read_image(path: Path) -> bytes:
    """The contents of an image's file. One beyond the limit is read only far enough to show it."""
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)
