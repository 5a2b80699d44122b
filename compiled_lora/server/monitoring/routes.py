"""Adds the access log and `/metrics` to an application."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from ..backend import Backend
from ..config import ServingConfig


def add_monitoring(app: FastAPI, engine: Backend, config: ServingConfig) -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine.metrics(), media_type=CONTENT_TYPE_LATEST)
