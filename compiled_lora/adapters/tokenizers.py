"""The tokenizer and chat template that an adapter brings, if it does."""

import contextlib
import hashlib
import logging
import os
import threading
import weakref

from ..errors import shorten
from ..model.hf import tokenizer_files
from ..model.hf.tokenizer import Tokenizer, TokenizerLoader, with_templates
from .failures import FetchError, UnreadableError
from .sources import AdapterSource

logger = logging.getLogger(__name__)


class AdapterTokenizers:
    """Loads adapters' tokenizers, once for equal files, since each takes tens of megabytes.

    Those that differ only in their Jinja files share a vocabulary.
    """

    def __init__(self, loader: TokenizerLoader | None) -> None:
        self._loader = loader
        self._by_hash: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()
        self._origins: weakref.WeakKeyDictionary[Tokenizer, Tokenizer] = weakref.WeakKeyDictionary()
        """Keeps a tokenizer in `_by_hash` while one with other templates shares its vocabulary."""
        self._locks: weakref.WeakValueDictionary[tuple[int, bytes], threading.Semaphore]
        self._locks = weakref.WeakValueDictionary()
        """By hash, and by process, since a fork lacks the threads that held its parent's."""

    def find(self, source: AdapterSource, *, is_required: bool) -> Tokenizer | None:
        """An adapter's tokenizer, or None if the model's serves."""
        if self._loader is None:
            return None
        files: dict[str, bytes] = {}
        try:
            files = source.read_tokenizer_files()
            return self._load(files, self._loader) if files else None
        except FetchError:
            raise  # the tokenizer may be sound, so the model's must not stand in
        except Exception as error:  # `tokenizers` raises nothing narrower
            cause = shorten(str(error))
            if is_required:
                reason = f"it adds tokens, but its tokenizer fails: {cause}"
                raise UnreadableError(reason) from error
            logger.warning("the tokenizer in %s fails, so the model's is used: %r", source, cause)
        # Its templates and its settings may still be sound.
        with contextlib.suppress(Exception):
            if rest := tokenizer_files.matching(files, tokenizer_files.BESIDE_THE_VOCABULARY):
                return self._load(rest, self._loader)
        return None

    def _load(self, files: dict[str, bytes], loader: TokenizerLoader) -> Tokenizer:
        if not files:
            return loader.base
        digest = hashlib.sha256(b"\0".join([*map(str.encode, files), *files.values()])).digest()
        with self._locks.setdefault((os.getpid(), digest), threading.Semaphore()):
            tokenizer = self._by_hash.get(digest)
            if tokenizer is None:
                tokenizer = self._by_hash[digest] = self._make(files, loader)
        return tokenizer

    def _make(self, files: dict[str, bytes], loader: TokenizerLoader) -> Tokenizer:
        templates = tokenizer_files.matching(files, tokenizer_files.TEMPLATES)
        if not templates:
            return loader.load_for_adapter(files)
        origin = self._load({k: v for k, v in files.items() if k not in templates}, loader)
        tokenizer = with_templates(origin, templates)
        if tokenizer is not origin:
            self._origins[tokenizer] = origin
        return tokenizer
