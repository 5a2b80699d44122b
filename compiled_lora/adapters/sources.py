"""Where an adapter's config and tensors come from. Nothing after this knows which it was."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from ..model.hf.tokenizer import TOKENIZER_FILES
from .peft import files
from .peft.files import UnreadableError


class AdapterSource(ABC):
    """Gives an adapter as PEFT saves it. An evicted adapter is read from here again."""

    tokenizer_folder: Path | None = None
    """Where to look for a tokenizer or a chat template of its own."""

    @abstractmethod
    def read_config(self) -> files.AdapterConfigJson:
        """The fields of `adapter_config.json`. Raises UnreadableError."""

    @abstractmethod
    def read_tensors(self) -> Mapping[str, Tensor]:
        """PEFT's state dict. Raises UnreadableError."""


class FolderSource(AdapterSource):
    """An adapter's files on this machine."""

    def __init__(self, folder: Path) -> None:
        self._folder = self.tokenizer_folder = folder.absolute()

    def read_config(self) -> files.AdapterConfigJson:
        return files.read_config(self._folder)

    def read_tensors(self) -> Mapping[str, Tensor]:
        return files.read_tensors(self._folder)


class HubSource(FolderSource):
    """A snapshot of a repository on the Hub, which later commits there do not change."""

    def __init__(self, repo_id: str) -> None:
        wanted = [files.CONFIG, *files.WEIGHTS, *TOKENIZER_FILES]
        super().__init__(Path(huggingface_hub.snapshot_download(repo_id, allow_patterns=wanted)))


def open_source(location: str | os.PathLike[str]) -> AdapterSource:
    """The source that a `lora_path` names: a folder, a file in one, or a Hub id."""
    # Path's own methods raise on an unknown user, and on a name that is too long.
    path = Path(os.path.expanduser(location))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return FolderSource(path)
    if os.path.isfile(path):  # noqa: PTH113
        if path.name not in (files.CONFIG, *files.WEIGHTS):
            expected = f"an adapter's folder, {files.CONFIG} or {files.WEIGHTS[0]}"
            raise UnreadableError(f"{path} is not {expected}")
        return FolderSource(path.parent)
    try:
        return HubSource(str(location))
    except HFValidationError:
        raise UnreadableError(f"there is no folder {path}") from None
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        raise UnreadableError(
            f"there is no folder {path}, and the Hub gave no adapter of that name: {cause}"
        ) from error
