"""The HTTP routes."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import TypeVar, cast

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from .backend import Backend, JobStream
from .body import MAX_BODY_BYTES, Body
from .config import HttpConfig, ServingConfig
from .connections import STALL_SECONDS
from .messages import ApiError
from .monitoring.routes import add_monitoring
from .protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    LoadAdapterRequest,
    UnloadAdapterRequest,
)
from .responses import ResponseWriter, error_body

_B = TypeVar("_B", bound=Body)


def make_app(engine: Backend, config: ServingConfig, http: HttpConfig) -> FastAPI:
    """The application that serves this backend."""

    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        known = [secrets.compare_digest(given.encode(), key.encode()) for key in http.api_keys]
        if known and not (scheme.lower() == "bearer" and any(known)):
            raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'")

    app = FastAPI(openapi_url=None, root_path=http.root_path)
    started = int(time.time())
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if engine.is_alive else 503)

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
    if http.cors:
        app.add_middleware(CORSMiddleware, **http.cors._asdict())
    add_monitoring(app, engine, config)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    if not isinstance(error, ApiError):
        error = ApiError.internal()  # Starlette goes on to log it
    return JSONResponse(error_body(error), error.status)


async def _read(request: Request, kind: type[_B]) -> _B:
    # A web page may send a form to a local server, but not JSON.
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "send the header 'Content-Type: application/json'")
    data = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, f"a request's body may have {MAX_BODY_BYTES:,} bytes")
    except TimeoutError:
        raise ApiError(408, f"a request's body must arrive within {STALL_SECONDS} s") from None
    except ClientDisconnect:
        raise ApiError.client_gone() from None
    return kind.parse(bytes(data))


async def _generate(
    engine: Backend, config: ServingConfig, request: Request, body: GenerationRequest
) -> Response:
    job = body.job(config)
    cleanup = contextlib.ExitStack()

    async def open_job() -> JobStream:
        stream = await engine.open(job)
        cleanup.callback(engine.close, stream)
        disconnect.add_done_callback(lambda _: engine.close(stream))
        return stream

    with cleanup:
        # With the body read, all that the next message can say is that the client has gone.
        disconnect = asyncio.ensure_future(request.receive())
        opening = asyncio.create_task(open_job())
        for task in (disconnect, opening):
            cleanup.callback(task.cancel)
        await asyncio.wait([disconnect, opening], return_when=asyncio.FIRST_COMPLETED)
        if not opening.done():  # it waits for its adapter or its template, and holds a place
            raise ApiError.client_gone()
        writer = ResponseWriter(body, opening.result())
        if not body.stream:
            return await _whole(writer)
        return StreamingResponse(_events(writer, cleanup.pop_all()), media_type="text/event-stream")


async def _whole(writer: ResponseWriter) -> Response:
    """Encodes one choice at a time, since all of them at once could hold the loop for seconds."""
    answer = await writer.whole()
    choices = []
    for choice in cast(list[object], answer.pop("choices")):
        choices.append(JSONResponse(choice).body)
        await asyncio.sleep(0)
    other_fields = bytes(JSONResponse(answer).body)[1:-1]
    data = b'{%b,"choices":[%b]}' % (other_fields, b",".join(choices))
    return Response(data, media_type=JSONResponse.media_type)


async def _events(writer: ResponseWriter, cleanup: contextlib.ExitStack) -> AsyncIterator[str]:
    with cleanup:
        async for event in writer.events():
            yield event
