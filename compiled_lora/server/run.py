"""Runs the server until it is told to stop, or the engine dies."""

import asyncio
import contextlib
import errno
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from ..errors import ConfigError
from .app import make_app
from .config import HttpConfig, ServingConfig
from .connections import DRAIN_SECONDS, KEEP_ALIVE_SECONDS, drop_stalled_clients
from .control import end_suspended_jobs
from .engine_client import EngineClient
from .tls import Certificates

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


@contextlib.contextmanager
def _bind_unix(path: str) -> Iterator[socket.socket]:
    """The same for a Unix socket, whose file is there for the length of the block."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
                    Path(path).unlink()  # left by a server that was killed
            listener.bind(path)
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error}") from error
        try:
            yield listener
        finally:
            Path(path).unlink(missing_ok=True)


def serve(config: ServingConfig, http: HttpConfig) -> None:
    """Serve one engine, in a process of its own."""
    # These come first, so that a bad certificate or a port in use shows before the model loads.
    certificates = Certificates(http.tls) if http.tls else None
    with _bind_unix(http.uds) if http.uds else bind(http.host, http.port) as listener:
        _serve_on(listener, certificates, config, http)


def _serve_on(
    listener: socket.socket,
    certificates: Certificates | None,
    config: ServingConfig,
    http: HttpConfig,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine = EngineClient(config, http.max_sequences)
    app = make_app(engine, config, http)
    keep_alive = KEEP_ALIVE_SECONDS if http.keep_alive_seconds is None else http.keep_alive_seconds
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=keep_alive,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
    )
    if certificates:
        server.config.load()
        server.config.ssl = certificates.context

    def stop(*_: object) -> None:
        server.should_exit = True

    async def run() -> None:
        engine.listen(on_death=stop)
        listener.listen(server.config.backlog)
        logger.info("listening on %s", _url(listener, http))
        tasks = [asyncio.create_task(drop_stalled_clients(server))]
        if http.has_control_routes:
            tasks.append(asyncio.create_task(end_suspended_jobs(server, engine)))
        if certificates and http.tls and http.tls.refreshes:
            tasks.append(asyncio.create_task(certificates.follow()))
        await server.serve([listener])
        for task in tasks:
            task.cancel()

    # uvicorn drains on these signals, and then hands them on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        asyncio.run(run())
    finally:
        engine.stop()
    if not engine.is_alive:
        sys.exit("error: the engine has died")


def _url(listener: socket.socket, http: HttpConfig) -> str:
    if http.uds:
        return f"unix:{http.uds}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if http.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
