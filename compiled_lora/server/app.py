"""The HTTP routes."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Final, Protocol, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .client import Stream
from .messages import ApiError, Front, Job, Setup
from .protocol import Body, ChatCompletion, Completion, Generate, LoadAdapter, UnloadAdapter
from .responses import Answer, error_body

MAX_BODY_BYTES: Final = 2**22
_B = TypeVar("_B", bound=Body)


class Backend(Protocol):
    """One engine, as `client.EngineClient` has it, or several."""

    is_alive: bool
    max_model_len: int

    async def call(self, method: str, *arguments: Any) -> Any: ...

    async def open(self, job: Job) -> Stream: ...

    def close(self, stream: Stream) -> None: ...


def make_app(engine: Backend, setup: Setup, front: Front) -> FastAPI:
    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        known = [secrets.compare_digest(given.encode(), key.encode()) for key in front.keys]
        if known and not (scheme.lower() == "bearer" and any(known)):
            raise ApiError(401, "send the API key as 'Authorization: Bearer KEY'")

    app, started = FastAPI(openapi_url=None), int(time.time())
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if engine.is_alive else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await engine.call("metrics"), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/models")
    async def models() -> Response:
        shared = {"object": "model", "created": started, "owned_by": "compiled_lora"}
        shared["max_model_len"] = engine.max_model_len
        cards: list[tuple[str, str, str | None]]
        cards = [(name, setup.model, None) for name in setup.model_names]
        adapters = await engine.call("adapters")
        cards += [(name, path, setup.model_names[0]) for name, path in adapters.items()]
        data = [
            shared | {"id": name, "root": root, "parent": parent} for name, root, parent in cards
        ]
        return JSONResponse({"object": "list", "data": data})

    @guarded.post("/completions")
    async def completions(request: Request) -> Response:
        return await _generate(engine, setup, request, await _read(request, Completion))

    @guarded.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await _generate(engine, setup, request, await _read(request, ChatCompletion))

    if front.updating:

        @guarded.post("/load_lora_adapter")
        async def load(request: Request) -> Response:
            body = await _read(request, LoadAdapter)
            await engine.call("load", body.lora_name, body.lora_path, body.load_inplace)
            return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added.")

        @guarded.post("/unload_lora_adapter")
        async def unload(request: Request) -> Response:
            body = await _read(request, UnloadAdapter)
            await engine.call("unload", body.lora_name)
            return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} removed.")

    app.include_router(guarded)
    return app


async def _refuse(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return JSONResponse(error_body(error), error.status)


async def _read(request: Request, kind: type[_B]) -> _B:
    # A web page may send a form to a local server, but not JSON.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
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


async def _generate(engine: Backend, setup: Setup, request: Request, body: Generate) -> Response:
    stream = await engine.open(body.job(setup))
    answer, cleanup = Answer(body, stream), contextlib.ExitStack()
    cleanup.callback(asyncio.create_task(_close_on_disconnect(engine, request, stream)).cancel)
    cleanup.callback(engine.close, stream)

    async def events() -> AsyncIterator[str]:
        with cleanup:
            async for event in answer.events():
                yield event

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream")
    with cleanup:
        return JSONResponse(await answer.whole())


async def _close_on_disconnect(engine: Backend, request: Request, stream: Stream) -> None:
    """With the body read, the next message says that the client has gone."""
    await request.receive()
    engine.close(stream)
