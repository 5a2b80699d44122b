"""Gives each HTTP request an id and a record, and logs the record when its response has ended."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import quote, shorten
from .config import MonitoringConfig
from .errors import ErrorCounts

logger = logging.getLogger(__name__)

_HEADER = "x-request-id"
_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_CLIENT_GONE = 499


@dataclass
class AccessRecord:
    """One HTTP request. Its route fills in what it learns."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    model: str | None = None
    """As the client has named it, so it may name nothing."""
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0
    stream_error_status: int | None = None
    """The status of an error that came after a 200 had been sent."""


def record_of(request: Request) -> AccessRecord:
    record: AccessRecord = request.scope.setdefault("access_record", AccessRecord())
    return record


class AccessLog:
    """The ASGI middleware that returns `X-Request-Id`, logs each request and counts its error."""

    def __init__(self, app: ASGIApp, config: MonitoringConfig, errors: ErrorCounts) -> None:
        self._app = app
        self._config = config
        self._errors = errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.monotonic()
        record = record_of(Request(scope))
        if _SANE_ID.fullmatch(given := Headers(scope=scope).get(_HEADER, "")):
            record.request_id = given
        status = _CLIENT_GONE
        is_complete = False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                if not self._config.proxy_returns_request_id:
                    header = (_HEADER.encode(), record.request_id.encode())
                    message["headers"] = [*message.get("headers", ()), header]
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # whose traceback the server goes on to log
            status = 500
            is_complete = not isinstance(error, ClientDisconnect)
            raise
        finally:
            outcome = record.stream_error_status or (status if is_complete else _CLIENT_GONE)
            self._errors.observe(record.model, outcome)
            self._log(scope, record, outcome, time.monotonic() - start)

    def _log(self, scope: Scope, record: AccessRecord, status: int, seconds: float) -> None:
        """Leaves out the query, the headers and the body, which may hold keys and prompts."""
        path: str = scope["path"]
        route = path.removeprefix(scope.get("root_path", ""))
        if not self._config.has_access_log or route in self._config.unlogged_paths:
            return
        host, _ = scope.get("client") or ("-", 0)
        line = f"{host} {scope['method']} {shorten(path)!r} {status} {seconds * 1000:.0f} ms"
        line += f" id={record.request_id}"
        if record.model is not None:
            line += f" model={quote(record.model)} prompt_tokens={record.num_prompt_tokens}"
            line += f" output_tokens={record.num_output_tokens}"
        logger.log(logging.ERROR if status >= 500 else logging.INFO, line)
