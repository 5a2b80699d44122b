"""Turns the engine's messages into bytes for the pipe to the HTTP process."""

import logging
import pickle
from collections.abc import Iterable
from typing import Any, TypeAlias

from ..api.outputs import CompletionDelta
from .messages import ApiError, Events, Failure, Progress, Ready, RemoteResult

logger = logging.getLogger(__name__)

Message: TypeAlias = Ready | RemoteResult | Events

_PlainProgress: TypeAlias = tuple[int, int, list[tuple[Any, ...]]]


def pickled(message: Message) -> bytes:
    """A message's bytes, with an error in the place of any part that has none."""
    try:
        return pickle.dumps(_PlainEvents(message) if isinstance(message, list) else message)
    except Exception:
        logger.exception("a message could not be pickled")
    if isinstance(message, RemoteResult):
        return pickle.dumps(RemoteResult(message.call_id, ApiError.internal()))
    assert isinstance(message, list)
    return pickle.dumps(list(map(_picklable, message)))


class _PlainEvents:
    """Is pickled as plain tuples, and read back as the events.

    Named tuples take three times as long, and pickling holds the lock that the steps need.
    """

    def __init__(self, events: Events) -> None:
        self._events = events

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (list(map(_plain, self._events)),)


def _plain(event: Progress | Failure) -> _PlainProgress | Failure:
    if isinstance(event, Failure):
        return event
    job_id, prompt_index, deltas = event
    return job_id, prompt_index, list(map(tuple, deltas))


def _named(plain: Iterable[_PlainProgress | Failure]) -> Events:
    events: Events = []
    for event in plain:
        if isinstance(event, Failure):
            events.append(event)
        else:
            job_id, prompt_index, deltas = event
            events.append(Progress(job_id, prompt_index, list(map(CompletionDelta._make, deltas))))
    return events


def _picklable(event: Progress | Failure) -> Progress | Failure:
    try:
        pickle.dumps(event)
    except Exception:
        return Failure(event.job_id, ApiError.internal())
    return event
