"""Gets the bytes of an image that a request names by a URL. No URL is ever a local file."""

import base64
import http.client
import time
import urllib.parse
import urllib.request
from collections.abc import Collection
from http import HTTPStatus
from typing import Final

from ..errors import RequestError, quote, shorten

MAX_IMAGE_BYTES: Final = 20 * 2**20
FETCH_SECONDS: Final = 10
MAX_REDIRECTS: Final = 5

_BYTES_AT_ONCE = 2**16
_REDIRECTS = (301, 302, 303, 307, 308)


def read_url(url: str, allowed_domains: Collection[str]) -> bytes:
    """The contents of a data URL, or of a file on one of these hosts. Raises RequestError."""
    if url[:5].lower() == "data:":
        return _read_data_url(url)
    try:
        return _fetch(url, {domain.lower() for domain in allowed_domains})
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RequestError(f"{quote(url)} cannot be fetched: {shorten(repr(error))}") from error


def check_size(num_bytes: int) -> None:
    """Refuse a file that is too large."""
    if num_bytes > MAX_IMAGE_BYTES:
        raise RequestError(f"it has more than the limit of {MAX_IMAGE_BYTES:,} bytes")


def _read_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    if header.lower().startswith(("data:audio/", "data:video/")):
        raise RequestError("audio and video are not supported")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data URL must start as 'data:image/png;base64,' does")
    text = "".join(text.split())  # as `base64` wraps it in a shell
    check_size(len(text.rstrip("=")) * 3 // 4)
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise RequestError(f"its data is not base64: {error}") from None


def _fetch(url: str, allowed_domains: Collection[str]) -> bytes:
    # With only these handlers, urllib follows no redirect and knows no other scheme.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    deadline = time.monotonic() + FETCH_SECONDS
    for _ in range(MAX_REDIRECTS + 1):
        _check_allowed(url, allowed_domains)
        with opener.open(url, timeout=_seconds_until(deadline)) as response:
            if response.status == HTTPStatus.OK:
                return _read_body(response, deadline)
            if response.status not in _REDIRECTS:
                raise RequestError(f"{quote(url)} answered with HTTP {response.status}")
            url = urllib.parse.urljoin(url, response.headers["Location"])
    raise RequestError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _check_allowed(url: str, allowed_domains: Collection[str]) -> None:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise RequestError(
            f"{quote(url)} is not a data, http or https URL, and local files are never read"
        )
    if "@" in parts.netloc:  # on whose host parsers disagree
        raise RequestError("a URL with a user's name or a password is not supported")
    if parts.hostname not in allowed_domains and parts.netloc.lower() not in allowed_domains:
        raise RequestError(
            f"the host {quote(parts.hostname)} is not in allowed_media_domains "
            "(--allowed-media-domains): send the image as a data URL"
        )


def _read_body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    check_size(response.length or 0)
    data = bytearray()
    while part := response.read1(_BYTES_AT_ONCE):
        data += part
        check_size(len(data))
        _seconds_until(deadline)
    return bytes(data)


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError(f"it took more than {FETCH_SECONDS} s")
    return seconds
