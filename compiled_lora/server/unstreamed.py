"""Answers a request's body without HTTP, as a line of a batch needs."""

from .answers import Answers
from .backend import Backend
from .config import ServingConfig
from .messages import ApiError
from .protocols.generation import Served
from .protocols.routes import GENERATION_ROUTES


async def answer(
    engine: Backend, config: ServingConfig, route: str, data: bytes, request_id: str
) -> bytes:
    """The JSON that this route would answer with. Raises ApiError."""
    if route not in GENERATION_ROUTES:
        raise ApiError(404, f"url must be one of {', '.join(GENERATION_ROUTES)}", "url")
    body = GENERATION_ROUTES[route].parse(data)
    if body.stream:
        raise ApiError(400, "a batch's answers cannot be streamed", "stream")
    job = body.job(Served(config, engine.sampling_defaults), request_id)
    stream = await engine.open(job)
    try:
        return await body.writer(Answers(stream), config).whole()
    finally:
        engine.close(stream)
