"""Where an adapter's config and tensors come from. Nothing after this knows which it was."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from torch import Tensor

from ..api.adapter_url import is_remote, local_path
from ..model.hf.hub import hub_failure
from . import hub
from .failures import FetchError, NoSuchAdapterError, SourceUnavailableError, UnreadableError
from .peft import files
from .remote_folder import RemoteFolder

_FILE_NAMES = (files.CONFIG, *files.WEIGHTS)
"""A path that names one of these means its folder."""


class AdapterSource(ABC):
    """Gives an adapter as PEFT saves it. An evicted adapter is read from here again."""

    @abstractmethod
    def read_config(self) -> files.AdapterConfigJson:
        """The fields of `adapter_config.json`. Raises UnreadableError."""

    @abstractmethod
    def read_tensors(self) -> Mapping[str, Tensor]:
        """PEFT's state dict. Raises UnreadableError."""

    def read_tokenizer_files(self) -> dict[str, bytes]:
        """Those of a tokenizer or a chat template of its own, by path. Raises UnreadableError."""
        return {}

    def read_other_config(self, name: str) -> Mapping[str, object]:
        """The fields of one of `files.OTHER_CONFIGS`, if it was saved. Raises UnreadableError."""
        return {}

    def unchanged(self) -> contextlib.AbstractContextManager[None]:
        """A block that raises UnreadableError unless all that it reads is of one version."""
        return contextlib.nullcontext()


class FolderSource(AdapterSource):
    """An adapter's files on this machine."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def __str__(self) -> str:
        return str(self._folder)

    def read_config(self) -> files.AdapterConfigJson:
        return files.read_config(self._folder)

    def read_tensors(self) -> Mapping[str, Tensor]:
        return files.read_tensors(self._folder)

    def read_tokenizer_files(self) -> dict[str, bytes]:
        return files.read_tokenizer_files(self._folder)

    def read_other_config(self, name: str) -> Mapping[str, object]:
        return files.read_other_config(self._folder, name)

    def unchanged(self) -> contextlib.AbstractContextManager[None]:
        return files.unchanged([self._folder / name for name in _FILE_NAMES])


class RemoteSource(AdapterSource):
    """An adapter's files at a URL. Each read downloads them, as `unchanged` last found them."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._found: RemoteFolder | None = None

    def __str__(self) -> str:
        return self._url

    def read_config(self) -> files.AdapterConfigJson:
        return self._folder().read_config()

    def read_tensors(self) -> Mapping[str, Tensor]:
        return self._folder().read_tensors()

    def read_tokenizer_files(self) -> dict[str, bytes]:
        if contents := self._folder().read_tokenizer_files():
            self._folder().check_unchanged()  # they must be those of the weights
        return contents

    def read_other_config(self, name: str) -> Mapping[str, object]:
        return self._folder().read_other_config(name)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        folder = self._found = RemoteFolder.find(self._url)
        try:
            yield
        except FetchError:
            raise
        except Exception:
            folder.check_unchanged()  # a change also explains any damage that the block met
            raise
        folder.check_unchanged()

    def _folder(self) -> RemoteFolder:
        return self._found or RemoteFolder.find(self._url)


def open_source(location: str | os.PathLike[str]) -> AdapterSource:
    """The source that a `lora_path` names: a folder, a file in one, a URL or a Hub id."""
    location = os.fspath(location)
    if is_remote(location):
        folder, _, name = location.rpartition("/")
        return RemoteSource(folder if name in ("", *_FILE_NAMES) else location)
    # Path's own methods raise on an unknown user, and on a name that is too long.
    path = Path(os.path.expanduser(local_path(location)))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return FolderSource(path)
    if os.path.isfile(path):  # noqa: PTH113
        if path.name not in _FILE_NAMES:
            expected = f"an adapter's folder, {files.CONFIG} or {files.WEIGHTS[0]}"
            raise UnreadableError(f"{path} is not {expected}")
        return FolderSource(path.parent)
    on_hub = hub.HubLocation.parse(location)
    if on_hub is None:
        raise NoSuchAdapterError(f"there is no folder {path}")
    try:
        return FolderSource(hub.download(on_hub))
    except UnreadableError:
        raise
    except HFValidationError:
        raise NoSuchAdapterError(f"there is no folder {path}") from None
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        raise _download_error(path, error) from error


def _download_error(path: Path, error: Exception) -> UnreadableError:
    if failure := hub_failure(error):
        if failure.status is None and isinstance(error, LocalEntryNotFoundError):
            return NoSuchAdapterError(f"there is no folder {path}, and {failure.cause}")
        kind = SourceUnavailableError if failure.is_transient else UnreadableError
        return kind(f"{path} cannot be downloaded: {failure.cause}")
    if isinstance(error, OSError) and error.strerror:  # such as a full disk
        return UnreadableError(f"{path} cannot be downloaded: {error.strerror}")
    cause = str(error).strip().partition("\n")[0]
    return NoSuchAdapterError(
        f"there is no folder {path}, and the Hub gave no adapter of that name: check the name, "
        f"and set HF_TOKEN if it is private ({cause})"
    )
