"""Adds the access log and `/metrics` to an application."""

from fastapi import FastAPI, Response

from ..backend import Backend
from ..config import ServingConfig
from .access import AccessLog
from .errors import ErrorCounts
from .logs import start_logging

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def add_monitoring(app: FastAPI, engine: Backend, config: ServingConfig) -> None:
    """Also starts the log of this process, which on Ray is not the command's."""
    start_logging(config.monitoring)
    errors = ErrorCounts(config)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine.metrics() + errors.metrics(), media_type=_TEXT_FORMAT)

    # `add_middleware` would put it inside the handler that answers a fault with a 500.
    build_stack = app.build_middleware_stack
    app.build_middleware_stack = lambda: AccessLog(build_stack(), config.monitoring, errors)  # type: ignore[method-assign]
