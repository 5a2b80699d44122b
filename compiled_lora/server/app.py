"""The HTTP routes."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Final, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .backend import Backend, JobStream
from .messages import ApiError, HttpConfig, ServingConfig
from .protocol import (
    Body,
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    LoadAdapterRequest,
    UnloadAdapterRequest,
)
from .responses import ResponseWriter, error_body

MAX_BODY_BYTES: Final = 2**22
_B = TypeVar("_B", bound=Body)


def make_app(engine: Backend, config: ServingConfig, http: HttpConfig) -> FastAPI:
    """The application that serves this backend."""

    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        known = [secrets.compare_digest(given.encode(), key.encode()) for key in http.api_keys]
        if known and not (scheme.lower() == "bearer" and any(known)):
            raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'")

    app = FastAPI(openapi_url=None)
    started = int(time.time())
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if engine.is_alive else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine.metrics(), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/models")
    async def models() -> Response:
        def card(name: str, root: str, parent: str | None) -> dict[str, object]:
            return {
                "id": name,
                "object": "model",
                "created": started,
                "owned_by": "compiled_lora",
                "max_model_len": engine.max_model_len,
                "root": root,
                "parent": parent,
            }

        adapters = await engine.list_adapters()
        data = [card(name, config.model, None) for name in config.model_names]
        data += (card(name, path, config.model_names[0]) for name, path in adapters.items())
        return JSONResponse({"object": "list", "data": data})

    @guarded.post("/completions")
    async def completions(request: Request) -> Response:
        return await _generate(engine, config, request, await _read(request, CompletionRequest))

    @guarded.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await _generate(engine, config, request, await _read(request, ChatCompletionRequest))

    if http.allow_lora_updating:

        @guarded.post("/load_lora_adapter")
        async def load(request: Request) -> Response:
            body = await _read(request, LoadAdapterRequest)
            await engine.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
            return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added.")

        @guarded.post("/unload_lora_adapter")
        async def unload(request: Request) -> Response:
            body = await _read(request, UnloadAdapterRequest)
            await engine.unload_adapter(body.lora_name)
            return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} removed.")

    app.include_router(guarded)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    assert isinstance(error, ApiError)
    return JSONResponse(error_body(error), error.status)


async def _read(request: Request, kind: type[_B]) -> _B:
    # A web page may send a form to a local server, but not JSON.
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "send the header 'Content-Type: application/json'")
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise ApiError(413, f"a request's body may have {MAX_BODY_BYTES:,} bytes")
    except ClientDisconnect:
        raise ApiError(499, "the client has gone") from None
    return kind.parse(bytes(data))


async def _generate(
    engine: Backend, config: ServingConfig, request: Request, body: GenerationRequest
) -> Response:
    stream = await engine.open(body.job(config))
    writer = ResponseWriter(body, stream)
    cleanup = contextlib.ExitStack()
    cleanup.callback(asyncio.create_task(_close_on_disconnect(engine, request, stream)).cancel)
    cleanup.callback(engine.close, stream)

    async def events() -> AsyncIterator[str]:
        with cleanup:
            async for event in writer.events():
                yield event

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    with cleanup:
        return JSONResponse(await writer.whole())


async def _close_on_disconnect(engine: Backend, request: Request, stream: JobStream) -> None:
    """Abort a job whose client goes. With the body read, that is all the next message can say."""
    await request.receive()
    engine.close(stream)
