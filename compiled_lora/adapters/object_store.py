"""Lists and downloads files by URL through fsspec, in bounded time and with errors of our own.

A driver's message may hold a signed URL or the server's root, so only its class is passed on.
fsspec is imported on first use, since that would add a tenth of a second to every start.
"""

import asyncio
import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from datetime import datetime
from http import HTTPStatus
from typing import Any, BinaryIO, Final, NamedTuple, TypeAlias, cast

from .failures import (
    AccessDeniedError,
    ChangedError,
    NoSuchAdapterError,
    SourceUnavailableError,
    UnreadableError,
)

ANSWER_SECONDS: Final = 15
"""How long the store has for each request, the driver's retries included."""
_MIN_BYTES_PER_SECOND = 2**20
"""A download has longer, by its size at this rate."""
_PIECE_BYTES = 2**25
_S3_CONNECTIONS = 256
"""With botocore's own 10, as many slow downloads would hold up every other request."""

# Each driver has its own names for these.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "created")

_Details: TypeAlias = Mapping[str, Any]
"""What a driver lists of one file or folder."""


class StoredFile(NamedTuple):
    """One version of a file. Two are equal only if it was not written in between."""

    url: str
    size: int
    version: str
    modified: float
    """In seconds since the epoch, which a store may round down. 0 if it does not say."""


class Listing(NamedTuple):
    """What lies directly in a folder, by name."""

    files: dict[str, StoredFile]
    folders: list[str]


def list_folder(url: str) -> Listing:
    """Ask the store what a folder holds now. Raises NoSuchAdapterError if it is not there."""
    listing = Listing({}, [])
    for details in cast(list[_Details], _ask(url, "ls", detail=True)):
        name = posixpath.basename(details["name"].rstrip("/"))
        if details["type"] == "file":
            listing.files[name] = _stored_file(f"{url}/{name}", details)
        elif details["type"] == "directory":
            listing.folders.append(name)
    return listing


def list_tree(url: str) -> list[str]:
    """The relative path of each file below a folder. S3 gives a thousand for each request."""
    _, folder = _connect(url)
    prefix = f"{folder.rstrip('/')}/"
    paths = cast(list[str], _ask(url, "find"))
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def is_missing(url: str) -> bool:
    """Whether the store says that nothing is there. fsspec's `exists` hides failures."""
    # S3 denies the question to those who may list only a part of the bucket.
    with contextlib.suppress(AccessDeniedError):
        try:
            _ask(url, "info")
        except NoSuchAdapterError:
            return True
    return False


def download(file: StoredFile, target: BinaryIO) -> None:
    """Copy a file in pieces, and never more of it than was listed."""
    for start in range(0, file.size, _PIECE_BYTES):
        size = min(_PIECE_BYTES, file.size - start)
        seconds = size // _MIN_BYTES_PER_SECOND
        try:
            piece = cast(bytes, _ask(file.url, "cat_file", seconds, start=start, end=start + size))
        except NoSuchAdapterError as error:
            raise ChangedError(file.url) from error
        if len(piece) != size:
            raise ChangedError(file.url)
        target.write(piece)


def _stored_file(url: str, details: _Details) -> StoredFile:
    version = repr([details.get(field) for field in (*_VERSION_FIELDS, *_TIME_FIELDS)])
    match next(filter(None, map(details.get, _TIME_FIELDS)), None):
        case datetime() as moment:
            modified = moment.timestamp()
        case float(seconds):
            modified = seconds
        case _:
            modified = 0
    return StoredFile(url, details["size"], version, modified)


def _ask(url: str, method: str, extra_seconds: int = 0, **options: object) -> object:
    """Call a method of fsspec's on a URL, on fsspec's own loop, which can give up on it."""
    import fsspec.asyn

    filesystem, path = _connect(url)

    async def call() -> object:
        filesystem.invalidate_cache()  # drivers remember listings for ever
        if filesystem.async_impl:
            return await getattr(filesystem, f"_{method}")(path, **options)
        return await asyncio.to_thread(getattr(filesystem, method), path, **options)

    with _naming_failures(url):
        seconds = ANSWER_SECONDS + extra_seconds
        return fsspec.asyn.sync(fsspec.asyn.get_loop(), call, timeout=seconds)


def _connect(url: str) -> tuple[Any, str]:
    """A URL's file system, which fsspec keeps, and its path there."""
    import fsspec

    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise UnreadableError(f"{protocol}:// needs a package that is missing: {error}") from error
    except ValueError as error:
        raise UnreadableError(f"fsspec knows no protocol {protocol}://") from error
    options = {}
    if protocol in ("s3", "s3a"):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS} | configured
    with _naming_failures(url):
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    return filesystem, path


@contextlib.contextmanager
def _naming_failures(url: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise NoSuchAdapterError(f"there is no folder {url}") from error
    except TimeoutError as error:
        message = f"{url} cannot be read: the object store did not answer in time"
        raise SourceUnavailableError(message) from error
    except Exception as error:  # drivers raise their own libraries' errors too
        cause = type(error).__name__
        if _is_denial(error):
            advice = "check the credentials in the environment, and their right to list and read"
            raise AccessDeniedError(f"access to {url} is denied ({cause}): {advice}") from error
        message = f"{url} cannot be read: the object store is out of reach, or failed ({cause})"
        raise SourceUnavailableError(message) from error


def _is_denial(error: Exception) -> bool:
    """Drivers share no class for this, and most of theirs cannot be imported here."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return (
        isinstance(error, PermissionError)
        or status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        or any(word in type(error).__name__ for word in ("Credential", "Authentication"))
        or str(error).startswith(HTTPStatus.FORBIDDEN.phrase)
    )
