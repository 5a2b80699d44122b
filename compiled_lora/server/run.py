"""Runs the server until it is told to stop, or the engine dies."""

import asyncio
import logging
import signal
import socket
import sys

import uvicorn

from .app import make_app
from .client import EngineClient
from .messages import Front, Setup

logger = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


def serve(setup: Setup, front: Front) -> None:
    # Bound first, so that a port in use shows before the model has loaded.
    listener = bind(front.host, front.port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine = EngineClient(setup, front.most_sequences)
    app = make_app(engine, setup, front)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))

    def stop(*_: object) -> None:
        server.should_exit = True

    async def run() -> None:
        engine.listen(on_death=stop)
        listener.listen(server.config.backlog)
        logger.info("listening on http://%s:%d", *listener.getsockname()[:2])
        await server.serve([listener])

    # uvicorn drains on these signals, and then hands them on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        asyncio.run(run())
    finally:
        engine.stop()
    if not engine.is_alive:
        sys.exit("error: the engine has died")
