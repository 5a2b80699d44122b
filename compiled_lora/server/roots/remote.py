"""A --lora-root in an object store, which may be slow or down at any time."""

import contextlib
import logging
import posixpath
import time
from typing import Final, NamedTuple

from ...adapters import object_store
from ...adapters.failures import (
    FetchError,
    NoSuchAdapterError,
    SourceUnavailableError,
    UnreadableError,
)
from ...api.adapter_url import is_remote, url_fault
from ...errors import ConfigError
from .background import BackgroundCalls
from .base import (
    CONFIG,
    MAX_LISTED,
    AdapterRoot,
    FolderSnapshot,
    Stamp,
    canonical_name,
    normal_form,
)

logger = logging.getLogger(__name__)

RECHECK_PATIENCE_SECONDS: Final = 1
"""How long the requests of an adapter that serves wait to hear whether it has changed."""
LISTING_PATIENCE_SECONDS: Final = 5
"""How long `/v1/models` waits for a new listing, before it gives the last one."""
LISTING_SECONDS: Final = 30
"""How long a listing is reused."""


class _Listing(NamedTuple):
    """Every adapter that was under the root."""

    names: frozenset[str]
    began: float


class RemoteRoot(AdapterRoot):
    """Adapters under an fsspec URL."""

    def __init__(self, url: str) -> None:
        if fault := url_fault(url):
            raise ConfigError(f"--lora-root is refused: {fault}")
        if not url.partition("://")[2].strip("/"):
            raise ConfigError(f"--lora-root {url} names no bucket")
        super().__init__(url.rstrip("/"))
        self._rechecks = BackgroundCalls(self._find)
        self._listings = BackgroundCalls(_list)
        self._listing = _Listing(frozenset(), began=float("-inf"))
        self._listing_expires_at = float("-inf")

    def check(self) -> None:
        """A store has no empty folders, so the root may be missing, but its bucket may not."""
        protocol, _, path = self._location.partition("://")
        bucket = f"{protocol}://{path.partition('/')[0]}"
        try:
            with contextlib.suppress(NoSuchAdapterError):
                object_store.list_folder(self._location)
                return
            if object_store.is_missing(bucket):
                raise ConfigError(f"--lora-root: there is no bucket {bucket}")
        except UnreadableError as error:
            raise ConfigError(f"--lora-root: {error}") from error
        logger.warning("there is nothing under --lora-root %s yet", self._location)

    def relative(self, path: str) -> str | None:
        if f"{path}/".startswith(f"{self._location}/"):
            return normal_form(path.removeprefix(self._location).lstrip("/"))
        return None if is_remote(path) else normal_form(path)

    def snapshot(self, relative: str) -> FolderSnapshot | None:
        # To list a folder that is not there, s3fs lists its parent, which may be huge.
        config = f"{self._url_of(relative)}/{CONFIG}"
        if url_fault(config) or object_store.is_missing(config):
            return None
        return self._find(relative)

    def recheck(self, relative: str) -> FolderSnapshot | None:
        try:
            return self._rechecks.result(relative, RECHECK_PATIENCE_SECONDS)
        except TimeoutError:
            raise SourceUnavailableError("the object store is slow to answer") from None

    def names(self) -> list[str]:
        if time.monotonic() >= self._listing_expires_at:
            with contextlib.suppress(TimeoutError):  # a later call takes the result
                try:
                    self._listing = self._listings.result(self._location, LISTING_PATIENCE_SECONDS)
                    self._listing_expires_at = self._listing.began + LISTING_SECONDS
                except FetchError as error:
                    logger.warning(
                        "--lora-root cannot be listed, so its last list stands: %s", error
                    )
                    self._listing_expires_at = time.monotonic() + LISTING_SECONDS
        return sorted(self._listing.names)[:MAX_LISTED]

    def is_deleted(self, relative: str, seen_at: float) -> bool:
        listing = self._listing
        if listing.began <= seen_at or relative in listing.names:
            return False
        try:
            return self.recheck(relative) is None  # some drivers' `find` passes over failures
        except FetchError:
            return False

    def _url_of(self, relative: str) -> str:
        return self._location if relative == "." else f"{self._location}/{relative}"

    def _find(self, relative: str) -> FolderSnapshot | None:
        # This needs torch, and so the engine's process.
        from ...adapters.remote_folder import RemoteFolder

        try:
            folder = RemoteFolder.find(self._url_of(relative))
        except NoSuchAdapterError:
            return None
        # S3 rounds times down, so a file may be up to a second younger than it says.
        stamps = {f.url: Stamp(f.version, f.size, f.modified + 1) for f in folder.all_files()}
        return FolderSnapshot(folder.url, stamps)


def _list(url: str) -> _Listing:
    began = time.monotonic()
    try:
        paths = object_store.list_tree(url)
    except NoSuchAdapterError:
        paths = []
    folders = (posixpath.dirname(p) or "." for p in paths if posixpath.basename(p) == CONFIG)
    # A key may be spelt as no request can name it.
    names = {f for f in folders if canonical_name(f) == f and not url_fault(f"{url}/{f}")}
    if len(names) > MAX_LISTED:
        logger.warning("--lora-root is too large to list whole: %d are listed", MAX_LISTED)
    return _Listing(frozenset(names), began)
