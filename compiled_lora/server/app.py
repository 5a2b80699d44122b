"""The HTTP routes."""

import functools
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ..version import __version__
from .answers import preload_parser
from .backend import Backend
from .config import HttpConfig, ServingConfig
from .control import control_routes
from .engine_client import EngineClient
from .exchange import read_body, run_job
from .messages import ApiError, DescribeTokenizer, TokenizerQuery, Tokens
from .monitoring.access import record_of
from .monitoring.routes import add_monitoring
from .protocols.adapters import LoadAdapterRequest, UnloadAdapterRequest
from .protocols.anthropic_writer import anthropic_error
from .protocols.body import Body, Json
from .protocols.generation import ModelRequest
from .protocols.routes import JOB_ROUTES
from .protocols.tokens import CountTokensRequest, DetokenizeRequest, TokenizeRequest
from .protocols.writer import openai_error

_B = TypeVar("_B", bound=Body)
_Handler: TypeAlias = Callable[[Request, _B], Awaitable[Response]]
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


class _Router(APIRouter):
    """Routes that read their own bodies, which FastAPI would do with no limits."""

    def __init__(self, api_keys: Sequence[str]) -> None:
        async def authorise(request: Request) -> None:
            _check_key(request, api_keys)

        super().__init__(dependencies=[Depends(authorise)])
        self.bodies: dict[str, type[Body]] = {}

    def add_post(self, path: str, kind: type[_B], handler: _Handler[_B]) -> None:
        async def route(request: Request) -> Response:
            return await handler(request, await read_body(request, kind))

        self.bodies[path] = kind
        self.add_api_route(path, route, methods=["POST"], name=kind.__name__)


def make_app(engine: Backend, config: ServingConfig, http: HttpConfig) -> FastAPI:
    """The application that serves this backend."""
    preload_parser()
    app = FastAPI(
        title="compiled_lora", version=__version__, openapi_url=None, root_path=http.root_path
    )
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        return Response(status_code=200 if engine.is_alive else 503)

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    guarded = _Router(http.api_keys)
    for path, body in JOB_ROUTES.items():
        guarded.add_post(path, body, functools.partial(run_job, engine, config))
    _add_models(guarded, engine, config)
    _add_tokenizer(guarded, engine, config)
    if http.allow_lora_updating:
        _add_adapter_updates(guarded, engine)
    if http.has_control_routes:
        assert isinstance(engine, EngineClient)  # they are refused with replicas
        guarded.include_router(control_routes(engine, http))
    app.include_router(guarded)
    if http.has_openapi:
        described = functools.cache(functools.partial(_openapi, app, guarded.bodies))
        app.add_route("/openapi.json", lambda _: JSONResponse(described()), include_in_schema=False)
    if http.cors:
        app.add_middleware(CORSMiddleware, **http.cors._asdict())
    add_monitoring(app, engine, config)
    return app


def _add_models(router: _Router, engine: Backend, config: ServingConfig) -> None:
    started = int(time.time())

    def card(name: str, root: str, parent: str | None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "compiled_lora",
            "max_model_len": engine.max_model_len,
            "root": root,
            "parent": parent,
        }

    async def cards() -> list[Json]:
        adapters = await engine.list_adapters()
        bases = [card(name, config.model, None) for name in config.model_names]
        return bases + [card(name, path, config.model_names[0]) for name, path in adapters.items()]

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": await cards()})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        for each in await cards():
            if each["id"] == name:
                return JSONResponse(each)
        raise ApiError.unknown_model(name, "model")


def _add_tokenizer(router: _Router, engine: Backend, config: ServingConfig) -> None:
    async def tokenize(_: Request, body: TokenizeRequest) -> Response:
        ids, names = cast(Tokens, await engine.ask_tokenizer(body.query(config)))
        sizes = {"count": len(ids), "max_model_len": engine.max_model_len}
        return JSONResponse({**sizes, "tokens": ids, "token_strs": names})

    async def count_tokens(_: Request, body: CountTokensRequest) -> Response:
        tokens = cast(Tokens, await engine.ask_tokenizer(body.query(config)))
        return JSONResponse({"input_tokens": len(tokens.ids)})

    async def detokenize(_: Request, body: DetokenizeRequest) -> Response:
        return JSONResponse({"prompt": await engine.ask_tokenizer(body.query(config))})

    router.add_post("/tokenize", TokenizeRequest, tokenize)
    router.add_post("/v1/messages/count_tokens", CountTokensRequest, count_tokens)
    router.add_post("/detokenize", DetokenizeRequest, detokenize)

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        adapters = ModelRequest(model=model, adapters=None).named_adapters(config)
        info = cast(Json, await engine.ask_tokenizer(TokenizerQuery(adapters, DescribeTokenizer())))
        return JSONResponse(
            info | {"chat_template": config.protocol.chat_template or info["chat_template"]}
        )


def _add_adapter_updates(router: _Router, engine: Backend) -> None:
    async def load(request: Request, body: LoadAdapterRequest) -> Response:
        record_of(request).model = body.lora_name
        await engine.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added.")

    async def unload(_: Request, body: UnloadAdapterRequest) -> Response:
        await engine.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} removed.")

    router.add_post("/v1/load_lora_adapter", LoadAdapterRequest, load)
    router.add_post("/v1/unload_lora_adapter", UnloadAdapterRequest, unload)


def _check_key(request: Request, keys: Sequence[str]) -> None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    known = [secrets.compare_digest(each.encode(), key.encode()) for each in given for key in keys]
    if known and not any(known):
        raise ApiError(401, "send the API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    if not isinstance(error, ApiError):
        error = ApiError.internal()  # Starlette goes on to log it
    is_anthropics = request.scope["path"].removesuffix("/count_tokens").endswith("/v1/messages")
    return JSONResponse((anthropic_error if is_anthropics else openai_error)(error), error.status)


def _openapi(app: FastAPI, bodies: Mapping[str, type[Body]]) -> Json:
    """FastAPI's description of the routes, with the bodies that it does not know of."""
    document = app.openapi()
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in bodies.values()], ref_template=_SCHEMA_REFERENCE
    )
    for path, kind in bodies.items():
        content = {JSONResponse.media_type: {"schema": references[kind, "validation"]}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return document
