"""Keeps clients from holding the server's connections, and makes room for many."""

import asyncio
import logging
import resource
import time
from collections.abc import Iterator
from typing import Final, NamedTuple, NoReturn, cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

logger = logging.getLogger(__name__)

STALL_SECONDS: Final = 60
"""How long a client may take over its request, or go without taking any of its answer."""
STOPPING_STALL_SECONDS: Final = 10
"""The same, once the server has been told to stop."""
DRAIN_SECONDS: Final = 600
"""How long answers may then go on."""
KEEP_ALIVE_SECONDS: Final = 60
"""uvicorn's 5 s is how long httpx reuses a connection, so requests would race its close."""

_SWEEP_SECONDS = 0.5
_MAX_FILES = 2**20


def raise_file_limit(max_sequences: int) -> None:
    """Allow as many open files as we may: the usual soft limit is less than a full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_FILES)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    if wanted <= max_sequences:
        message = "only %d files may be open, too few for --max-queued-requests: raise `ulimit -Hn`"
        logger.warning(message, wanted)


class _Wait(NamedTuple):
    """What the server awaits from a client. While this stays the same, the client has stalled."""

    transport: asyncio.Transport
    exchange: object
    """uvicorn's record of the latest request, or None before the first."""
    num_unsent_bytes: int


async def drop_stalled_clients(server: uvicorn.Server) -> NoReturn:
    """Cut the connections of clients that neither send nor read, which aborts their requests.

    A time-out in a route would not do: uvicorn waits for headers before any route runs, and keeps
    a response that has not been read after its route has returned.
    """
    since: dict[_Wait, float] = {}
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        now = time.monotonic()
        since = {wait: since.get(wait, now) for wait in _waits(server)}
        patience = STOPPING_STALL_SECONDS if server.should_exit else STALL_SECONDS
        for wait, start in since.items():
            if now - start > patience:
                wait.transport.abort()  # `close` would wait until all had been sent


def _waits(server: uvicorn.Server) -> Iterator[_Wait]:
    """One for each connection on which it is the client's turn."""
    # With WebSockets off, each is of this class or of its twin for httptools.
    for connection in cast(set[H11Protocol], server.server_state.connections):
        exchange = connection.cycle
        transport = connection.transport
        try:
            num_unsent_bytes = transport.get_write_buffer_size()
        except AttributeError:  # a TLS transport that was closed twice, which asyncio will end
            continue
        awaits_request = exchange is None or exchange.more_body or exchange.response_complete
        # Until the next request's first byte, uvicorn's own timer runs.
        is_idle = connection.timeout_keep_alive_task is not None and not transport.is_closing()
        if (awaits_request and not is_idle) or num_unsent_bytes:
            yield _Wait(transport, exchange, num_unsent_bytes)
