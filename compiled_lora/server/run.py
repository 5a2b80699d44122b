"""Runs the server until it is told to stop, or the engine dies."""

import asyncio
import logging
import signal
import socket
import sys

import uvicorn

from ..errors import ConfigError
from .app import make_app
from .config import HttpConfig, ServingConfig
from .connections import DRAIN_SECONDS, STALL_SECONDS, drop_stalled_clients
from .engine_client import EngineClient

logger = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """A socket on this address, which does not listen yet."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


def serve(config: ServingConfig, http: HttpConfig) -> None:
    """Serve one engine, in a process of its own."""
    # Bound first, so that a port in use shows before the model has loaded.
    listener = bind(http.host, http.port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine = EngineClient(config, http.max_sequences)
    app = make_app(engine, config, http)
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            ws="none",
            # uvicorn's 5 s is how long httpx reuses a connection, so requests would race its close.
            timeout_keep_alive=STALL_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )

    def stop(*_: object) -> None:
        server.should_exit = True

    async def run() -> None:
        engine.listen(on_death=stop)
        listener.listen(server.config.backlog)
        logger.info("listening on http://%s:%d", *listener.getsockname()[:2])
        watchdog = asyncio.create_task(drop_stalled_clients(server))
        await server.serve([listener])
        watchdog.cancel()

    # uvicorn drains on these signals, and then hands them on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        asyncio.run(run())
    finally:
        engine.stop()
    if not engine.is_alive:
        sys.exit("error: the engine has died")
