"""Follows each job through the engine: from its arrival, by its requests, to its last event."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..api.lora_request import LoRAChoice, quote_names
from ..api.outputs import CompletionDelta
from ..api.request import Request
from ..engine.loop import EngineLoop
from .adapter_names import AdapterNames
from .messages import ApiError, Events, Failure, Job, Progress, PromptInfo
from .monitoring.counts import Counts, RequestCounter
from .monitoring.labels import ByAdapter
from .monitoring.snapshot import EngineSnapshot

if TYPE_CHECKING:
    from ..engine.request_state import RequestState

logger = logging.getLogger(__name__)


@dataclass
class _OpenRequest:
    """One prompt of a job, from its submission to its last event."""

    job_id: int
    prompt_index: int
    is_streamed: bool
    counter: RequestCounter
    has_failed: bool = False
    """Whether its report has, so that it only waits to be aborted."""


class Jobs:
    """The jobs that have come and have not ended, and the counts of all that have run."""

    def __init__(self, loop: EngineLoop, names: AdapterNames, max_adapter_labels: int) -> None:
        self.total = Counts()
        self._by_adapter = ByAdapter(max_adapter_labels, Counts)
        self._loop = loop
        self._names = names
        self._unsubmitted: dict[int, tuple[Job, float]] = {}
        """By id, with its time of arrival, each that has been neither submitted nor aborted."""
        self._open: dict[RequestState, _OpenRequest] = {}
        self._open_by_job: dict[int, dict[RequestState, None]] = {}

    # For any thread.

    def add(self, job_id: int, job: Job) -> None:
        """Take a job in, so that it can be aborted while it waits for `submit`."""
        self._unsubmitted[job_id] = job, time.monotonic()

    def submit(self, job_id: int) -> list[PromptInfo]:
        """Read a job's adapters, prepare a request for each of its prompts, and queue them."""
        if (added := self._unsubmitted.get(job_id)) is None:
            raise ApiError.client_gone()
        job, arrival = added
        try:
            prepared = self._prepare(job_id, job)
            prompts = self._describe_prompts(prepared, job)
            for index, state in enumerate(prepared):
                counter = RequestCounter(self.total, self._by_adapter, arrival)
                self._open[state] = _OpenRequest(job_id, index, job.stream, counter)
            self._open_by_job[job_id] = dict.fromkeys(prepared)
            self._loop.submit(prepared)
        finally:
            # Of this and `abort`, whichever comes second ends the requests.
            is_aborted = self._unsubmitted.pop(job_id, None) is None
        if is_aborted:
            self._loop.abort(prepared)
        return prompts

    def abort(self, job_id: int) -> None:
        if self._unsubmitted.pop(job_id, None) is None:
            self._loop.abort(list(self._open_by_job.get(job_id, ())))

    # For the thread that steps.

    def take_events(self, advanced: Sequence["RequestState"]) -> Events:
        """Count what a step's requests have gained, and return what their clients are to hear."""
        now = time.monotonic()
        events: Events = []
        for state in advanced:
            request = self._open[state]
            if state.finished:
                self._forget(state, request.job_id)
            if request.has_failed:
                continue
            try:
                request.counter.observe(state, now)
                if state.finished:  # as it is after any error
                    deltas = [self._for_client(delta, state) for delta in state.take_deltas()]
                elif request.is_streamed:
                    deltas = state.take_deltas()
                else:
                    continue
                events.append(Progress(request.job_id, request.prompt_index, deltas))
            except Exception:
                logger.exception("request %r could not be reported", state.request_id)
                request.has_failed = True
                events.append(Failure(request.job_id, ApiError.internal()))
        return events

    def snapshot(self) -> EngineSnapshot:
        requests = list(self._open)  # at one stroke, since other threads add to it
        return EngineSnapshot.take(self._loop.core, requests, self.total, self._by_adapter)

    def _prepare(self, job_id: int, job: Job) -> list["RequestState"]:
        self._loop.suspension.check_takes_requests()  # before any adapter is read
        with self._names.holding_mix(job.adapters) as mix:
            return self._loop.prepare(_requests_of(job_id, job, mix))

    def _describe_prompts(self, prepared: Sequence["RequestState"], job: Job) -> list[PromptInfo]:
        try:
            return [
                PromptInfo(
                    num_tokens=len(state.prompt.token_ids),
                    echo=state.prompt_text() if job.echo else "",
                    token_ids=state.prompt.token_ids if job.returns_token_ids else None,
                    reply=state.prompt.reply,
                )
                for state in prepared
            ]
        except Exception:
            self._loop.discard(prepared)
            raise

    def _forget(self, state: "RequestState", job_id: int) -> None:
        del self._open[state], self._open_by_job[job_id][state]
        if not self._open_by_job[job_id]:
            del self._open_by_job[job_id]

    def _for_client(self, delta: CompletionDelta, state: "RequestState") -> CompletionDelta:
        """Equal adapters share their weights, so an error about a file may be about another's."""
        if delta.finish_reason != "error" or not self._names.mentions_root(str(delta.stop_reason)):
            return delta
        names = quote_names(state.lora_request)
        reason = f"the files of {names} could not be read again; the server's log has the cause"
        return delta._replace(stop_reason=reason)


def _requests_of(job_id: int, job: Job, lora: LoRAChoice) -> list[Request]:
    """Their ids are only for the log: a client may give many jobs one id."""
    name = job.request_id or str(job_id)
    ids = [name] if len(job.prompts) == 1 else [f"{name}-{i}" for i in range(len(job.prompts))]
    return [
        Request(request_id, prompt, job.pooling or job.params, lora, job.options, job.priority)
        for request_id, prompt in zip(ids, job.prompts, strict=True)
    ]
