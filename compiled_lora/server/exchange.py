"""One HTTP request's way: its body is read, its job is run, and its response is sent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from .answers import Answers
from .backend import Backend, JobStream
from .config import ServingConfig
from .connections import STALL_SECONDS
from .messages import ApiError
from .monitoring.access import AccessRecord, record_of
from .protocols.body import Body, too_large
from .protocols.generation import JobRequest, Served
from .protocols.writer import Writer

_B = TypeVar("_B", bound=Body)


async def read_body(request: Request, kind: type[_B]) -> _B:
    """Raises ApiError."""
    # A web page may send a form to a local server, but not JSON.
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "send the header 'Content-Type: application/json'")
    data = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > kind.max_bytes:
                    raise too_large()
    except TimeoutError:
        raise ApiError(408, f"a request's body must arrive within {STALL_SECONDS} s") from None
    except ClientDisconnect:
        raise ApiError.client_gone() from None
    return kind.parse(bytes(data))


async def run_job(
    engine: Backend, config: ServingConfig, request: Request, body: JobRequest
) -> Response:
    """Answer a request, and abort its job if its client goes."""
    record = record_of(request)
    record.model = body.model_name(config)
    job = body.job(Served(config, engine.sampling_defaults), record.request_id)
    record.request_id = job.request_id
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
        answers = Answers(opening.result())
        cleanup.callback(_fill_in, record, answers)
        writer = body.writer(answers, config)
        if not job.stream:
            return Response(await writer.whole(), media_type=JSONResponse.media_type)
        assert isinstance(writer, Writer)
        return StreamingResponse(_events(writer, cleanup.pop_all()), media_type="text/event-stream")


async def _events(writer: Writer, cleanup: contextlib.ExitStack) -> AsyncIterator[str]:
    with cleanup:
        async for event in writer.stream():
            yield event


def _fill_in(record: AccessRecord, answers: Answers) -> None:
    record.num_prompt_tokens = answers.num_prompt_tokens
    record.num_output_tokens = answers.num_output_tokens
    if answers.job.stream and answers.error:
        record.stream_error_status = answers.error.status
