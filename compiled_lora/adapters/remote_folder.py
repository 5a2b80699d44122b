"""One version of an adapter in an object store: which of its files are read, and their download.

A copy lies on disk only while it is being parsed, so there is no cache to bound or to clean.
"""

import contextlib
import fnmatch
import io
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torch import Tensor

from ..model.hf import tokenizer_files
from . import object_store
from .failures import (
    ChangedError,
    FetchError,
    NoSuchAdapterError,
    SourceUnavailableError,
    UnreadableError,
)
from .object_store import StoredFile
from .peft import files

_MAX_HINTS = 10
_SUBFOLDERS = {posixpath.dirname(pattern) for pattern in tokenizer_files.ALL} - {""}


@dataclass(frozen=True)
class RemoteFolder:
    """The files that reading an adapter needs, as they were listed, by their paths in it."""

    url: str
    config: StoredFile
    weights: Mapping[str, StoredFile]
    """One form of them: a file, or an index and its shards."""
    tokenizer: Mapping[str, StoredFile]
    other_configs: Mapping[str, StoredFile] = field(compare=False)
    """Most adapters read none of them, so a change to these alone makes no new version."""

    @classmethod
    def find(cls, url: str) -> Self:
        """The adapter that is at a URL now. Raises NoSuchAdapterError if there is none."""
        stored, folders = object_store.list_folder(url)
        if files.CONFIG not in stored:
            hint = f"; its folders include {', '.join(folders[:_MAX_HINTS])}" if folders else ""
            raise NoSuchAdapterError(f"{url} has no {files.CONFIG}{hint}")
        for folder in _SUBFOLDERS.intersection(folders):
            with contextlib.suppress(NoSuchAdapterError):  # it has just been removed
                inner = object_store.list_folder(f"{url}/{folder}").files
                stored |= {f"{folder}/{name}": file for name, file in inner.items()}
        return cls(
            url,
            stored[files.CONFIG],
            _weights(url, stored),
            _tokenizer(stored),
            {name: stored[name] for name in files.OTHER_CONFIGS if name in stored},
        )

    def all_files(self) -> list[StoredFile]:
        return [self.config, *self.weights.values(), *self.tokenizer.values()]

    def check_unchanged(self) -> None:
        """Raise ChangedError unless all that has been downloaded so far is of this version."""
        with contextlib.suppress(NoSuchAdapterError):
            if self.find(self.url) == self:
                return
        raise ChangedError(self.url)

    def read_config(self) -> files.AdapterConfigJson:
        files.check_size(self.config.url, self.config.size, files.MAX_CONFIG_BYTES)
        with _local_copy(self.url, {files.CONFIG: self.config}) as folder:
            return files.read_config(folder)

    def read_other_config(self, name: str) -> Mapping[str, object]:
        if (file := self.other_configs.get(name)) is None:
            return {}
        files.check_size(file.url, file.size, files.MAX_CONFIG_BYTES)
        with _local_copy(self.url, {name: file}) as folder:
            return files.read_other_config(folder, name)

    def read_tensors(self) -> Mapping[str, Tensor]:
        files.check_room(self.url, (file.size for file in self.weights.values()))
        with _local_copy(self.url, self.weights) as folder:
            return files.read_tensors(folder)

    def read_tokenizer_files(self) -> dict[str, bytes]:
        size = sum(file.size for file in self.tokenizer.values())
        files.check_size(f"the tokenizer of {self.url}", size, files.MAX_TOKENIZER_BYTES)
        contents = {}
        for name, file in sorted(self.tokenizer.items()):
            object_store.download(file, buffer := io.BytesIO())
            contents[name] = buffer.getvalue()
        return contents


def _weights(url: str, stored: Mapping[str, StoredFile]) -> dict[str, StoredFile]:
    first = next((name for name in files.WEIGHTS if name in stored), None)
    if first is None:
        return {}
    names = {first}
    if first.endswith(".json"):
        try:
            files.check_size(stored[first].url, stored[first].size, files.MAX_INDEX_BYTES)
            with _local_copy(url, {first: stored[first]}) as folder:
                names.update(files.read_index(folder / first).values())
        except FetchError:
            raise
        except UnreadableError:
            pass  # reading the tensors reports a damaged index
    return {name: stored[name] for name in sorted(names) if name in stored}


def _tokenizer(stored: Mapping[str, StoredFile]) -> dict[str, StoredFile]:
    has_backend = tokenizer_files.BACKEND in stored
    vocabulary = [tokenizer_files.BACKEND] if has_backend else tokenizer_files.SLOW_VOCABULARIES
    patterns = [*vocabulary, *tokenizer_files.BESIDE_THE_VOCABULARY]
    return {name: file for name, file in stored.items() if _matches(name, patterns)}


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """As `glob` would have it, where a `*` matches no slash."""
    depth = path.count("/")
    return any(each.count("/") == depth and fnmatch.fnmatchcase(path, each) for each in patterns)


@contextlib.contextmanager
def _local_copy(url: str, stored: Mapping[str, StoredFile]) -> Iterator[Path]:
    """A temporary folder with these files. Errors in the block name the URL in its place."""
    size = sum(file.size for file in stored.values())
    with tempfile.TemporaryDirectory(prefix="compiled_lora-adapter-") as folder:
        try:
            if size > shutil.disk_usage(folder).free // 2:
                message = f"{url} needs {size:,} bytes, over half of the free space in TMPDIR"
                raise SourceUnavailableError(message)
            for name, file in stored.items():
                with Path(folder, name).open("wb") as target:
                    object_store.download(file, target)
        except OSError as error:
            message = f"{url} cannot be copied to TMPDIR: {error.strerror}"
            raise SourceUnavailableError(message) from error
        try:
            yield Path(folder)
        except UnreadableError as error:
            raise UnreadableError(str(error).replace(folder, url)) from error
