"""The tokenizer and chat template that an adapter brings, if it does."""

import copy
import hashlib
import json
import logging
import threading
import weakref
from pathlib import Path
from typing import Any

import transformers

from .files import TOKENIZER_FILES, UnreadableError, read_limited

logger = logging.getLogger(__name__)

_MAX_BYTES = 2**28


class Tokenizers:
    """Adapters with the same files share one tokenizer, since each takes tens of megabytes."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self._loaded: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, folder: Path, *, has_new_tokens: bool) -> Any:
        """None if the model's serves."""
        names = [name for name in TOKENIZER_FILES if (folder / name).is_file()]
        if self._base is None or not names:
            return None
        try:
            contents = {name: read_limited(folder / name, _MAX_BYTES) for name in names}
            key = hashlib.sha256(b"\0".join([*map(str.encode, names), *contents.values()])).digest()
            with self._lock:
                if (tokenizer := self._loaded.get(key)) is None:
                    tokenizer = self._loaded[key] = self._load(folder, contents)
        except Exception as error:  # `tokenizers` raises nothing narrower
            if has_new_tokens:
                raise UnreadableError(
                    f"it adds tokens, but its tokenizer fails: {error}"
                ) from error
            logger.warning("the tokenizer in %s fails, so the model's is used: %s", folder, error)
            return None
        return tokenizer

    def _load(self, folder: Path, contents: dict[str, bytes]) -> Any:
        config = json.loads(contents.get("tokenizer_config.json", b"{}"))
        if "tokenizer.json" in contents:
            # The file says it all, so no class or code that the config names is needed.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        elif "added_tokens.json" in contents:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        else:
            tokenizer = copy.copy(self._base)
            template = contents.get("chat_template.jinja", b"").decode()
            tokenizer.chat_template = template or config.get("chat_template")
        tokenizer.chat_template = tokenizer.chat_template or self._base.chat_template
        return tokenizer
