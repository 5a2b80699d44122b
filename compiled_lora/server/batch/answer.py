"""Answers the body on a line as its route would, without HTTP."""

from ..answers import Answers
from ..backend import Backend
from ..config import ServingConfig
from ..messages import ApiError
from ..protocols.generation import GenerationRequest, Served
from ..protocols.routes import JOB_ROUTES


async def answer(
    engine: Backend, config: ServingConfig, route: str, data: bytes, request_id: str
) -> bytes:
    """The JSON that this route would answer with. Raises ApiError."""
    if route not in JOB_ROUTES:
        raise ApiError(404, f"url must be one of {', '.join(JOB_ROUTES)}", "url")
    body = JOB_ROUTES[route].parse(data)
    if isinstance(body, GenerationRequest) and body.stream:
        raise ApiError(400, "a batch's answers cannot be streamed", "stream")
    job = body.job(Served(config, engine.sampling_defaults), request_id)
    stream = await engine.open(job)
    try:
        return await body.writer(Answers(stream), config).whole()
    finally:
        engine.close(stream)
