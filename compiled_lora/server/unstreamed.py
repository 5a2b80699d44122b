"""Answers a request's body without HTTP, as a line of a batch needs."""

import json

from .backend import Backend
from .config import ServingConfig
from .messages import ApiError
from .protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from .responses import ResponseWriter, error_body

_ROUTES: dict[str, type[GenerationRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatCompletionRequest,
}


async def answer(
    engine: Backend, config: ServingConfig, route: str, data: bytes, request_id: str
) -> bytes:
    """The JSON that this route would answer with. Raises ApiError."""
    if route not in _ROUTES:
        raise ApiError(404, f"url must be one of {', '.join(_ROUTES)}", "url")
    body = _ROUTES[route].parse(data)
    if body.stream:
        raise ApiError(400, "a batch's answers cannot be streamed", "stream")
    stream = await engine.open(body.job(config)._replace(request_id=request_id))
    try:
        return json.dumps(await ResponseWriter(body, stream).whole()).encode()
    finally:
        engine.close(stream)


def error_json(error: ApiError) -> dict[str, object]:
    """The body that a route would refuse with."""
    return error_body(error)
