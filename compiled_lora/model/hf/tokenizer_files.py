"""Glob patterns for the files in which transformers saves a tokenizer."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Final

BACKEND: Final = "tokenizer.json"
SLOW_VOCABULARIES: Final = ("*.model", "vocab.json", "merges.txt", "vocab.txt", "tekken.json")
"""What `BACKEND` is made from, if a folder lacks it."""
SETTINGS: Final = "tokenizer_config.json"
DEFAULT_TEMPLATE: Final = "chat_template.jinja"
TEMPLATES: Final = (DEFAULT_TEMPLATE, "additional_chat_templates/*.jinja")
PROCESSORS_TEMPLATE: Final = "chat_template.json"
BESIDE_THE_VOCABULARY: Final = (
    SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    PROCESSORS_TEMPLATE,
    *TEMPLATES,
)
ALL: Final = (BACKEND, *SLOW_VOCABULARIES, *BESIDE_THE_VOCABULARY)


def matching(files: Mapping[str, bytes], patterns: Iterable[str]) -> dict[str, bytes]:
    """Those of a folder's files, by their paths in it, that match one of the patterns."""
    return {path: files[path] for each in patterns for path in fnmatch.filter(files, each)}
