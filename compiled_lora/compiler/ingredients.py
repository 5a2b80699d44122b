"""The named facts that make up a cache entry's key, and how two sets of them differ, in words."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

Ingredients: TypeAlias = Mapping[str, str]
"""All that shapes an entry's code, by name, the most telling first.

Each value is text for people, a `digest`, or such text and then a digest.
"""

_DIGEST_LENGTH = 16
_TRAILING_DIGEST = re.compile(rf"(^| )[0-9a-f]{{{_DIGEST_LENGTH}}}$")


def digest(parts: Iterable[bytes]) -> str:
    """Stands for what is too long to keep in a manifest, such as source code."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:_DIGEST_LENGTH]


def readable(value: str) -> str:
    """An ingredient's value without its digest, which tells a person nothing."""
    return _TRAILING_DIGEST.sub("", value)


def differences(here: Ingredients, there: Ingredients) -> list[str]:
    """A phrase for each ingredient that is not the same in both."""
    phrases = []
    for name in {**here, **there}:
        values = (here.get(name, "unset"), there.get(name, "unset"))
        if values[0] != values[1]:
            new, old = map(readable, values)
            is_telling = new and old and new != old
            phrases.append(
                f"{name} is {new} here and {old} there" if is_telling else f"{name} changed"
            )
    return phrases
