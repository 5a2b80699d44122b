"""Downloads an adapter from the Hub: only the files that will be read, all from one commit."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

import huggingface_hub

from ..model.hf import tokenizer_files
from .failures import UnreadableError
from .peft import files

_REPO = r"(?P<repo>\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)"
_SPELLINGS = (
    # The Hub's own, in which only its special refs may have slashes that are not written as %2F.
    re.compile(rf"{_REPO}@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+)(/(?P<folder>.*))?"),
    re.compile(rf"{_REPO}(/(?P<folder>[^@]*))?(@(?P<revision>.+))?"),
)
_MAX_LENGTH = 1024


class HubLocation(NamedTuple):
    """A folder of a repository on the Hub."""

    repo_id: str
    revision: str | None
    folder: str
    """Empty for the repository's root."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read `org/repo`, with any `/folder` and `@revision`. None if it can only be a path."""
        if len(text) > _MAX_LENGTH:
            return None
        match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)
        if match is None:
            return None
        revision = unquote(match["revision"] or "")
        folder = (match["folder"] or "").strip("/")
        # Both become paths in the Hub's cache, which they must not leave.
        if any({"", ".", ".."} & set(path.split("/")) for path in (revision, folder) if path):
            return None
        return cls(match["repo"], revision or None, folder)


def download(location: HubLocation) -> Path:
    """The adapter's folder in the Hub's cache. Raises whatever the Hub's client does."""
    safetensors = [name for name in files.WEIGHTS if ".safetensors" in name]
    tokenizer = [tokenizer_files.BACKEND, *tokenizer_files.BESIDE_THE_VOCABULARY]
    snapshot = _download(location, [files.CONFIG, *files.OTHER_CONFIGS, *safetensors, *tokenizer])
    location = location._replace(revision=snapshot.name)  # the commit, even if the branch moves
    folder = snapshot / location.folder
    if not (folder / files.CONFIG).exists():
        raise UnreadableError(
            f"{location.repo_id} on the Hub has no {str(Path(location.folder, files.CONFIG))!r}: "
            "name an adapter in a subfolder as org/repo/folder"
        )
    if not (folder / tokenizer_files.BACKEND).exists():
        _download(location, tokenizer_files.SLOW_VOCABULARIES)
    if files.find_weights(folder) is None:
        _download(location, files.WEIGHTS)
    weights = files.find_weights(folder)
    if weights and (shards := set(files.read_index(weights).values())):
        _download(location, map(glob.escape, shards))
    return folder


def _download(location: HubLocation, patterns: Iterable[str]) -> Path:
    folder = glob.escape(location.folder)
    snapshot = huggingface_hub.snapshot_download(
        location.repo_id,
        revision=location.revision,
        allow_patterns=[str(Path(folder, pattern)) for pattern in patterns],
        ignore_patterns=str(Path(folder, "*/*.model")),  # here a `*` matches slashes too
    )
    return Path(snapshot)
