"""Which URLs may name an adapter.

One that passes holds no credentials, so logs, errors and `/v1/models` may show it. The errors here
never quote one that does not.
"""

import re
from typing import Final

from ..errors import RequestError

MAX_LENGTH: Final = 1024
CLIENT_PROTOCOLS: Final = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
"""Their URLs name a bucket, and the server's own settings say at which host it is."""

_FILE = "file://"
_URL = re.compile(r"(?P<protocol>[A-Za-z][\w+.:-]*)://(?P<authority>[^/]*)")
_AUTHORITY_WITHOUT_PASSWORD = re.compile(r"[^:]*(:\d{1,5})?")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def is_remote(location: str) -> bool:
    """Whether it is a URL of something other than this machine's files."""
    return bool(_URL.match(location)) and not location.startswith(_FILE)


def local_path(location: str) -> str:
    """The path of a `file://` URL. Anything else is returned as it is."""
    return location.removeprefix(_FILE)


def url_fault(location: str) -> str | None:
    """Why a URL cannot name an adapter. None if it can, or is a path."""
    url = _URL.match(location)
    if url is None or not is_remote(location):
        return None
    if len(location) > MAX_LENGTH or not location.isprintable():
        return f"a URL is at most {MAX_LENGTH:,} printable characters"
    if "::" in location:
        return "chained URLs, with '::', are not supported"
    if "?" in location or not _AUTHORITY_WITHOUT_PASSWORD.fullmatch(url["authority"]):
        return "a URL may hold no password and no query: give credentials in the environment"
    if url["protocol"] in ("http", "https"):
        return "HTTP cannot list a folder: name an object store, as in s3://BUCKET/PATH"
    if "#" in location or "\\" in location:  # drivers read these as a version and as a slash
        return "a URL may hold neither '#' nor a backslash"
    return None


def check_url(location: str) -> None:
    """Refuse a URL that cannot name an adapter."""
    if fault := url_fault(location):
        raise RequestError(f"the adapter's URL is refused: {fault}", "lora_path")


def check_clients_url(location: str) -> None:
    """Refuse also a URL by which a client would choose the host that the server connects to."""
    check_url(location)
    url = _URL.match(location)
    if url is None or not is_remote(location):
        return
    if url["protocol"] not in CLIENT_PROTOCOLS or not _BUCKET.fullmatch(url["authority"]):
        protocols = ", ".join(CLIENT_PROTOCOLS)
        message = f"this route takes a URL only as PROTOCOL://BUCKET/PATH, with one of {protocols}"
        raise RequestError(message, "lora_path")
