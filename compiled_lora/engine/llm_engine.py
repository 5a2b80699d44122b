"""`LLM.llm_engine`: an engine that its caller steps."""

from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, cast

from ..api.lora_request import LoRAChoice, LoRARequest
from ..api.outputs import AnyRequestOutput, RequestOutput
from ..api.request import Prompt, Request
from ..api.sampling_params import SamplingParams
from ..errors import RequestError
from .loop import EngineLoop
from .suspension import Change, PauseMode

if TYPE_CHECKING:
    from .core import EngineCore
    from .request_state import RequestState


class LLMEngine:
    """Drives an `EngineLoop` on the caller's thread, and knows requests by their ids.

    Use it from one thread at a time, but for `add_lora` and `list_loras`.
    """

    def __init__(self, core: "EngineCore") -> None:
        self.core = core
        self._requests: dict[str, RequestState] = {}
        """Those whose last output the caller has not been given."""
        self._advanced: list[RequestState] = []
        self._loop = EngineLoop(core, self._advanced.extend)

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRAChoice = None,
    ) -> None:
        """Check a request, read its adapters if they are new, and queue it."""
        self._add([Request(request_id, prompt, params, lora_request)])

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests, which then give no more output. Ids that have finished are passed over."""
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        if known := [self._requests.pop(each) for each in ids if each in self._requests]:
            self._loop.abort(known)
            self._loop.run_commands()

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[RequestOutput]:
        """Launch one step. Returns, whole so far, the requests that the step before advanced.

        A request that fails ends alone, with an error. If the step itself raises, the next call
        returns every request that was open, ended by that error.
        """
        return [cast(RequestOutput, self._output(request)) for request in self.advance()]

    def advance(self) -> list["RequestState"]:
        """`step`, without the cost of building outputs."""
        self._loop.step()
        wanted = self._requests
        advanced = [r for r in dict.fromkeys(self._advanced) if wanted.get(r.request_id) is r]
        self._advanced.clear()
        for request in advanced:
            if request.finished:
                del self._requests[request.request_id]
        return advanced

    def run_to_completion(
        self, requests: Sequence[Request]
    ) -> Generator[AnyRequestOutput, None, None]:
        """Answer requests in one batch, and yield each one's last output as it ends.

        If faults of ours have ended them all, this then raises the first.
        """
        self._loop.suspension.check_takes_requests()
        if not all(request.finished for request in self._requests.values()):
            raise RequestError(
                "requests added through llm_engine must end before generate is called"
            )
        self._requests.clear()
        faults = []
        try:
            self._add(requests)
            while self._requests:
                for request in self.advance():
                    if request.finished:
                        yield self._output(request)
                        finish = request.sequences[0].finish
                        if finish and finish.cause:
                            faults.append(finish.cause)
        finally:
            self.abort_request(list(self._requests))
        if faults and len(faults) == len(requests):
            raise faults[0]

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now. Another thread may keep calling `step` meanwhile.

        Returns False if its id is known and `load_inplace` is not set, so nothing was read.
        """
        return self._loop.add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        """Forget an id, if it is known. Its memory is freed when its last request has ended."""
        is_known = self._loop.remove_lora(lora_id)
        self._loop.run_commands()
        return is_known

    def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter on the device and in host memory until it is removed."""
        self._loop.pin_lora(lora_id)
        self._loop.run_commands()
        return True

    def list_loras(self) -> set[int]:
        return self._loop.list_loras()

    def sleep(self, level: int = 1, mode: PauseMode = "keep") -> None:
        """Free the device's memory. Open requests go on after `wake_up`, or as `mode` says."""
        self._change(self._loop.suspension.sleep(level, mode))

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take the memory back: all of it, or its "weights" or its "kv_cache"."""
        self._change(self._loop.suspension.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._loop.suspension.is_sleeping

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Running requests are recomputed, so it always succeeds."""
        self._change(self._loop.suspension.reset_prefix_cache())
        return True

    def close(self) -> None:
        self._loop.stop()
        self._requests.clear()
        self.core.close()

    def _change(self, change: Change) -> None:
        done = self._loop.change(change)
        self._loop.run_commands()
        while not done.done():  # the open requests come first
            self._loop.step()
        done.result()

    def _output(self, request: "RequestState") -> AnyRequestOutput:
        output = self._loop.output(request)
        if request.finished:  # building the output may have ended it
            self._requests.pop(request.request_id, None)
        return output

    def _add(self, requests: Sequence[Request]) -> None:
        self._loop.check_running()
        for request in requests:
            other = self._requests.get(request.request_id)
            if other and not other.finished:
                raise RequestError(
                    f"request {request.request_id!r} is already running", "request_id"
                )
        try:
            prepared = self._loop.prepare(requests)
            self._requests.update((request.request_id, request) for request in prepared)
            self._loop.submit(prepared)
        finally:
            self._loop.run_commands()
