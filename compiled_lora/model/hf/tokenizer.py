"""Loads tokenizers: a model's, and one that an adapter brings."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import transformers

from ...api.config import EngineConfig
from ...errors import ConfigError
from .config import hub_options, loading

Tokenizer: TypeAlias = transformers.TokenizersBackend
"""A tokenizer that the `tokenizers` library backs, as streaming and grammars need."""

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
"""Glob patterns for all that a folder may say about its tokenizer."""


def load_tokenizer(config: EngineConfig) -> Tokenizer:
    """The model's tokenizer, or the one that the `tokenizer` setting names."""
    name = config.tokenizer or config.model
    options = hub_options(config)
    if config.tokenizer:
        options["revision"] = None  # which is the model's
    with loading(f"the tokenizer of {name!r} (skip_tokenizer_init=True does without one)"):
        tokenizer = _fast(transformers.AutoTokenizer.from_pretrained(name, **options))
        # Given no files, transformers builds some tokenizers with special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError("it has no vocabulary")
    return tokenizer


def load_adapter_tokenizer(folder: Path, files: Mapping[str, bytes], base: Tokenizer) -> Tokenizer:
    """The tokenizer that these files of an adapter make. What they leave out is the model's."""
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    tokenizer: Tokenizer
    if "tokenizer.json" in files:
        # The file says it all, so no class or code that the config names is needed.
        tokenizer = Tokenizer.from_pretrained(folder)
    elif "added_tokens.json" in files:
        tokenizer = _fast(
            transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        )
    else:
        tokenizer = copy.copy(base)
        template = files.get("chat_template.jinja", b"").decode()
        tokenizer.chat_template = template or config.get("chat_template")
    tokenizer.chat_template = tokenizer.chat_template or base.chat_template
    return tokenizer


def _fast(tokenizer: object) -> Tokenizer:
    if not isinstance(tokenizer, Tokenizer):
        raise ConfigError("it is not backed by the `tokenizers` library")
    return tokenizer
