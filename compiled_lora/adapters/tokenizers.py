"""The tokenizer and chat template that an adapter brings, if it does."""

import hashlib
import logging
import threading
import weakref
from pathlib import Path

from ..errors import shorten
from ..model.hf.tokenizer import TOKENIZER_FILES, Tokenizer, TokenizerLoader
from .peft.files import UnreadableError, read_limited
from .sources import AdapterSource

logger = logging.getLogger(__name__)

_MAX_BYTES = 2**28
"""Of all its files together."""


class AdapterTokenizers:
    """Loads adapters' tokenizers, once for equal files, since each takes tens of megabytes."""

    def __init__(self, loader: TokenizerLoader | None) -> None:
        self._loader = loader
        self._by_hash: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def find(self, source: AdapterSource, *, is_required: bool) -> Tokenizer | None:
        """An adapter's tokenizer, or None if the model's serves."""
        folder = source.tokenizer_folder
        if self._loader is None or folder is None:
            return None
        try:
            return self._load(_read_files(folder), self._loader)
        except Exception as error:  # `tokenizers` raises nothing narrower
            cause = shorten(str(error))
            if is_required:
                reason = f"it adds tokens, but its tokenizer fails: {cause}"
                raise UnreadableError(reason) from error
            logger.warning("the tokenizer in %s fails, so the model's is used: %r", folder, cause)
            return None

    def _load(self, files: dict[str, bytes], loader: TokenizerLoader) -> Tokenizer | None:
        if not files:
            return None
        digest = hashlib.sha256(b"\0".join([*map(str.encode, files), *files.values()])).digest()
        with self._lock:
            tokenizer = self._by_hash.get(digest)
            if tokenizer is None:
                tokenizer = self._by_hash[digest] = loader.load_for_adapter(files)
        return tokenizer


def _read_files(folder: Path) -> dict[str, bytes]:
    """By their paths within the folder."""
    files = {}
    bytes_left = _MAX_BYTES
    for path in sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
        if path.is_file():
            data = files[str(path.relative_to(folder))] = read_limited(path, bytes_left)
            bytes_left -= len(data)
    return files
