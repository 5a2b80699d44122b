"""The routes with which a trainer pauses the engine, puts it to sleep and asks what it is."""

import asyncio
import json
from typing import Final, Literal, NoReturn, TypeVar

import uvicorn
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from ..engine.suspension import PauseMode
from .config import HttpConfig
from .engine_client import EngineClient
from .messages import ApiError
from .protocols.body import Body

WEIGHT_TRANSFER_ROUTES: Final = (
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
)

_Q = TypeVar("_Q", bound=Body)
_POLL_SECONDS = 0.5


class _NoQuery(Body):
    """The query of a route that takes none."""


class _PauseQuery(Body):
    """The query of /pause."""

    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class _SleepQuery(Body):
    """The query of /sleep."""

    level: int = 1
    mode: PauseMode = "keep"


class _WakeUpQuery(Body):
    """The query of /wake_up. Its tags are read apart, since there may be several."""

    tags: str | None = None


class _ResetQuery(Body):
    """The query of /reset_prefix_cache. Either value of each asks for what is done anyway."""

    reset_running_requests: bool = False
    reset_external: bool = False


class _InfoQuery(Body):
    """The query of /server_info."""

    config_format: Literal["text", "json"] = "text"


def control_routes(engine: EngineClient, http: HttpConfig) -> APIRouter:
    """vLLM's routes of its development mode, whose arguments are in the query."""

    async def check_origin(request: Request) -> None:
        # They have no JSON body, so any web page could send them to a local server as forms.
        allowed = http.cors.allow_origins if http.cors else ()
        if (origin := request.headers.get("origin")) and not {origin, "*"}.intersection(allowed):
            raise ApiError(403, "a web page may call this route only with --allowed-origins")

    router = APIRouter(dependencies=[Depends(check_origin)])
    _add_changes(router, engine)
    _add_questions(router, engine)
    for path in WEIGHT_TRANSFER_ROUTES:
        router.add_api_route(path, _refuse_weights, methods=["POST"], include_in_schema=False)
    return router


async def end_suspended_jobs(server: uvicorn.Server, engine: EngineClient) -> NoReturn:
    """Once the server is stopping, nobody can resume it: so it does not wait for paused jobs."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if server.should_exit and engine.is_alive and any(await engine.state()):
            engine.fail_jobs(ApiError(503, "the server has stopped while paused or asleep"))


def _add_changes(router: APIRouter, engine: EngineClient) -> None:
    @router.post("/pause")
    async def pause(request: Request) -> Response:
        query = _read_query(request, _PauseQuery)
        mode = "wait" if query.wait_for_inflight_requests else query.mode
        await engine.change_state("pause", mode, query.clear_cache)
        return JSONResponse({"status": "paused"})

    @router.post("/resume")
    async def resume(request: Request) -> Response:
        _read_query(request, _NoQuery)
        await engine.change_state("resume")
        return JSONResponse({"status": "resumed"})

    @router.post("/sleep")
    async def sleep(request: Request) -> Response:
        query = _read_query(request, _SleepQuery)
        await engine.change_state("sleep", query.level, query.mode)
        return JSONResponse({"status": "sleeping", "level": query.level})

    @router.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        _read_query(request, _WakeUpQuery)
        await engine.change_state("wake_up", request.query_params.getlist("tags"))
        return JSONResponse({"is_sleeping": (await engine.state()).is_sleeping})

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        _read_query(request, _ResetQuery)
        await engine.change_state("reset_prefix_cache")
        return JSONResponse({"success": True})


def _add_questions(router: APIRouter, engine: EngineClient) -> None:
    @router.get("/is_paused")
    async def is_paused() -> Response:
        return JSONResponse({"is_paused": (await engine.state()).is_paused})

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return JSONResponse({"is_sleeping": (await engine.state()).is_sleeping})

    @router.get("/server_info")
    async def server_info(request: Request) -> Response:
        is_text = _read_query(request, _InfoQuery).config_format == "text"
        info = await engine.describe()
        return JSONResponse({"vllm_config": json.dumps(info) if is_text else info})

    @router.get("/get_world_size")
    async def get_world_size() -> Response:
        parallel_config = (await engine.describe())["parallel_config"] or {}
        return JSONResponse({"world_size": parallel_config["world_size"]})


async def _refuse_weights() -> Response:
    raise ApiError(
        501,
        "the base model's weights cannot be replaced: train a LoRA adapter, "
        "and send each version of it with /v1/load_lora_adapter",
    )


def _read_query(request: Request, kind: type[_Q]) -> _Q:
    """A query is checked as a body is. Raises ApiError."""
    return kind.parse(json.dumps(dict(request.query_params)).encode())
