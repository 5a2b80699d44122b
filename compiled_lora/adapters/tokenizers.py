"""The tokenizer and chat template that an adapter brings, if it does."""

import hashlib
import logging
import threading
import weakref
from pathlib import Path

from ..model.hf.tokenizer import TOKENIZER_FILES, Tokenizer, load_adapter_tokenizer
from .peft.files import UnreadableError, read_limited
from .sources import AdapterSource

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 2**28


class AdapterTokenizers:
    """Loads adapters' tokenizers, once for equal files, since each takes tens of megabytes."""

    def __init__(self, base: Tokenizer | None) -> None:
        self._base = base
        self._by_hash: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def find(self, source: AdapterSource, *, is_required: bool) -> Tokenizer | None:
        """An adapter's tokenizer, or None if the model's serves."""
        folder = source.tokenizer_folder
        if self._base is None or folder is None:
            return None
        try:
            return self._load(folder, self._base)
        except Exception as error:  # `tokenizers` raises nothing narrower
            if is_required:
                reason = f"it adds tokens, but its tokenizer fails: {error}"
                raise UnreadableError(reason) from error
            logger.warning("the tokenizer in %s fails, so the model's is used: %s", folder, error)
            return None

    def _load(self, folder: Path, base: Tokenizer) -> Tokenizer | None:
        names = [name for name in TOKENIZER_FILES if (folder / name).is_file()]
        if not names:
            return None
        contents = {name: read_limited(folder / name, _MAX_FILE_BYTES) for name in names}
        digest = hashlib.sha256(b"\0".join([*map(str.encode, names), *contents.values()])).digest()
        with self._lock:
            tokenizer = self._by_hash.get(digest)
            if tokenizer is None:
                tokenizer = self._by_hash[digest] = load_adapter_tokenizer(folder, contents, base)
        return tokenizer
