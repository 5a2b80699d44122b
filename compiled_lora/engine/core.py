"""The engine itself: requests go in by `prepare` and `submit`, and come out by `step`."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable

import torch

from ..adapters.manager import AdapterManager
from ..api.config import EngineConfig
from ..api.lora_request import quote_names
from ..api.request import Request
from ..api.stats import Acceptance, CompileStats, EngineStats
from ..errors import AsleepError, shorten
from ..kv_cache.manager import KVCacheManager
from ..model.hf.config import load_hf_config
from ..model.hf.sampling_defaults import load_sampling_defaults
from ..model.hf.tokenizer import Tokenizer, TokenizerLoader
from ..scheduler.finish import ABORTED, NOT_FINITE, Finish, failure, step_failure
from ..scheduler.plan import PendingResult, StepPlan
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import Sequence
from ..speculation.factory import create_speculator
from ..utils.gc_control import gc_paused, gc_paused_for_startup
from .executors import create_executor
from .images import ImageReader, NoImages
from .input_processor import InputProcessor
from .request_state import RequestState
from .vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_FETCH_WAIT_SECONDS = 0.02
"""How long an idle step waits for an adapter, before new requests get a turn."""


class EngineCore:
    """Owns the scheduler, the adapters and the executor, and steps them when it is told to.

    Any thread may call `prepare` and `discard`, and use `adapters` as `AdapterManager` allows.
    The rest is for the thread that steps.
    """

    def __init__(self, config: EngineConfig, compile_stats: CompileStats) -> None:
        self.config = config
        with gc_paused_for_startup():
            with compile_stats.phase("load config and tokenizer"):
                hf_config = load_hf_config(config)
                self.sampling_defaults = load_sampling_defaults(config)
                tokenizers = (
                    None if config.skip_tokenizer_init else TokenizerLoader(config, hf_config)
                )
            self.executor = create_executor(config, hf_config, compile_stats)
        stored = getattr(hf_config, "quantization_config", None) or {}
        self.quantization: str | None = stored.get("quant_method") or config.quantization
        runner = self.executor.runner
        self.limits = runner.limits
        self.adapters = AdapterManager(config, self.executor.targets, self.limits.pool, tokenizers)
        self.input_processor = InputProcessor(
            Vocabulary(runner.decoder.spec.vocab_size, tokenizers.base if tokenizers else None),
            self.limits.max_model_len,
            self.executor.eos_token_ids,
            config.seed,
            getattr(hf_config.get_text_config(), "pad_token_id", None),
            self._image_reader(),
        )
        self.speculator = None
        if config.speculative_config:
            draft_runner = self.executor.draft_runner
            self.speculator = create_speculator(config.speculative_config, runner, draft_runner)
        self.acceptance: dict[str | None, Acceptance] = {}
        """What came of the drafts of ended requests, by adapter name; None is the base model."""
        self._request_of: dict[Sequence, RequestState] = {}
        self._unfinished: dict[RequestState, list[Sequence]] = {}
        """Each submitted request's sequences, less the last ones, if those have ended."""
        self._held: dict[RequestState, None] = {}
        """Requests that wait for the engine to run again, outside the scheduler."""
        self._in_flight: PendingResult | None = None
        self._advanced: dict[RequestState, None] = {}
        self._totals_at_reset: Counter[str] = Counter()
        self._start_afresh()

    def get_tokenizer(self) -> Tokenizer:
        return self.input_processor.vocabulary.require_tokenizer("get_tokenizer")

    def prepare(self, requests: Collection[Request]) -> list[RequestState]:
        """Read adapters, tokenise and check: all of the requests or, if any is invalid, none.

        Each result holds its adapters, so it must go to `submit` or to `discard`.
        """
        leases = self.adapters.acquire([request.lora_request for request in requests])
        try:
            return list(map(self.input_processor.process, requests, leases))
        except BaseException:
            for lease in leases:
                self.adapters.release(lease)
            raise

    def discard(self, requests: Iterable[RequestState]) -> None:
        """Let go of prepared requests that will not be submitted."""
        for request in requests:
            self.adapters.release(request.lease)

    def submit(self, requests: Iterable[RequestState]) -> None:
        """Queue prepared requests."""
        for request in requests:
            self._request_of.update(dict.fromkeys(request.sequences, request))
            self._unfinished[request] = list(request.sequences)
            self.scheduler.add(*request.sequences)

    def hold(self, requests: Iterable[RequestState]) -> None:
        """Keep prepared requests waiting until `submit_held`."""
        self._held.update(dict.fromkeys(requests))

    def submit_held(self) -> None:
        self.submit(self._held)
        self._held.clear()

    @property
    def has_requests(self) -> bool:
        """Whether there are any `scheduled_requests`."""
        return bool(self._unfinished)

    def scheduled_requests(self) -> list[RequestState]:
        """Those that have been submitted, and have not ended."""
        return list(self._unfinished)

    def step(self) -> list[RequestState]:
        """Launch one step, and return the requests that the step before it has advanced.

        So the host plans step n + 1 while the device runs step n. A request's fault ends only that
        request. This raises if it is interrupted, or if no request can be to blame: call `reset`.
        """
        return self._advance(self._launch_and_take_result)

    def finish_step(self) -> list[RequestState]:
        """Like `step`, but it launches nothing. So none is then in flight."""
        return self._advance(self._take_result)

    def clear_kv_cache(self) -> None:
        """Empty the prefix cache, after `finish_step`. Running requests will be recomputed."""
        self.scheduler.clear_kv_cache()

    def sleep(self) -> None:
        """Free the device's memory, after `finish_step`. No step may run until it is all back."""
        self.clear_kv_cache()
        self.adapters.sleep()
        self.executor.sleep()

    def wake_up(self, tags: Collection[str], still_asleep: Collection[str]) -> None:
        """Take these parts of the memory back. If there is no room, it may be called again."""
        try:
            self.executor.wake_up(tags)
        except torch.OutOfMemoryError as error:
            advice = "free some of its memory, and call wake_up again"
            message = f"the engine stays asleep, since the device has no room for it: {advice}"
            raise AsleepError(f"{message} ({shorten(str(error))})") from error
        if "weights" not in still_asleep:
            self.adapters.wake_up(with_pool=not still_asleep)

    def abort(self, requests: Iterable[RequestState]) -> None:
        """End prepared or submitted requests now. Those that have ended already are passed over."""
        for request in requests:
            self.end(request, ABORTED)

    def fail(self, request: RequestState, finish: Finish) -> None:
        """End all of a request's answers with an error, and log it, with any traceback."""
        logger.error(
            "request %r: %r", request.request_id, finish.stop_reason, exc_info=finish.cause
        )
        self.end(request, finish)
        for sequence in request.sequences:
            sequence.finish = finish

    def end(self, request: RequestState, finish: Finish) -> None:
        """End those of a request's answers that have not ended, and let go of it."""
        if request in self._unfinished:
            for sequence in request.sequences:
                self.scheduler.finish(sequence, sequence.finish or finish)
            self._retire(request)
        self._held.pop(request, None)
        self.discard([request])
        request.finished = True
        for sequence in request.sequences:
            sequence.finish = sequence.finish or finish
        try:
            request.flush_text()
        except Exception:
            logger.exception("request %r may lack the end of its text", request.request_id)

    def reset(self) -> None:
        """Drop every request, and all that is cached on the device.

        A step that was interrupted leaves pages promised but unwritten, so none can be trusted.
        """
        self.discard(self._unfinished | self._held)
        self._held.clear()
        self._request_of.clear()
        self._unfinished.clear()
        self._totals_at_reset = self._totals()
        self.adapters.reset_pool()
        self._start_afresh()

    def free_unused(self) -> None:
        """Free the memory of adapters that are no longer needed. `step` does this too."""
        self.adapters.sync()
        if not self._request_of:
            self.executor.finish_uploads()

    def stats(self) -> EngineStats:
        num_held = sum(len(request.sequences) for request in self._held)
        return EngineStats(
            num_requests_running=len(self.scheduler.running),
            num_requests_waiting=len(self.scheduler.waiting) + num_held,
            kv_cache_usage_perc=self.scheduler.kv_cache.usage,
            lora_adapters=len(self.adapters.ids()),
            lora_pool_usage_perc=self.adapters.pool.used / (self.limits.pool.size or 1),
            lora_host_bytes=self.adapters.host_cache.memory_bytes,
            **self._totals(),
        )

    def close(self) -> None:
        """Let go of the device's memory, even if a caller still holds this object."""
        try:
            self.executor.close()
        finally:
            self.input_processor.close()
            self.adapters.close()
            del self.executor, self.adapters, self.scheduler, self.speculator, self._in_flight
            gc.collect()
            torch.cuda.empty_cache()

    def _image_reader(self) -> ImageReader | NoImages:
        decoder = self.executor.runner.decoder
        if decoder.tower is None:
            return NoImages(str(self.executor.image_refusal))
        is_two_way = decoder.spec.has_two_way_layers
        return ImageReader(self.config, decoder.tower.processor, self.limits, is_two_way=is_two_way)

    def _start_afresh(self) -> None:
        kv_cache = KVCacheManager(
            self.limits.num_pages,
            self.limits.paging,
            self.limits.num_state_slots,
            enable_prefix_caching=self.config.enable_prefix_caching,
        )
        self.scheduler = Scheduler(self.limits, kv_cache, self.adapters.pool, self.speculator)
        self._in_flight = None
        self._advanced.clear()

    def _totals(self) -> Counter[str]:
        """The counts of `EngineStats` that only ever grow."""
        totals = Counter(
            num_preemptions_total=self.scheduler.num_preemptions,
            lora_loads_total=self.adapters.pool.num_loads,
            lora_evictions_total=self.adapters.pool.num_evictions,
            lora_waits_total=self.scheduler.waiting.num_waits_for_room,
            images_encoded_total=self.scheduler.features.num_encoded,
        )
        totals.update(self._totals_at_reset)
        return totals

    @gc_paused()
    def _advance(self, work: Callable[[], None]) -> list[RequestState]:
        try:
            work()
        except Exception as error:
            self.executor.check_health()
            self._in_flight = None
            if not self.scheduler.recover(step_failure(error)):
                raise
            logger.warning("a step failed, and its requests will be recomputed", exc_info=True)
        return self._take_advanced()

    def _launch_and_take_result(self) -> None:
        if self.scheduler.needs_result():
            self._take_result()
        with self.executor.on_device():
            plan = self.scheduler.schedule()
            launched = self._launch(plan) if plan else None
        if not (launched or self._in_flight):
            self.adapters.pool.wait_for_a_fetch(_FETCH_WAIT_SECONDS)
        self._take_result()
        self._in_flight = launched

    def _launch(self, plan: StepPlan) -> PendingResult:
        """Launch a step. While its model runs, any grammars take in the step before."""
        if not plan.has_grammars:
            return self.executor.execute(plan)
        sample = self.executor.execute_model(plan)
        try:
            self._take_result()
            bitmasks = self.scheduler.grammar_bitmasks()
        except BaseException:
            sample({})  # other ranks are waiting for the tokens
            raise
        return sample(bitmasks)

    def _take_result(self) -> None:
        """Wait for the step in flight, if there is one, and give its tokens to their requests."""
        if self._in_flight:
            self.scheduler.update(self._in_flight.wait(), self._read_token)
            self._in_flight = None

    def _read_token(self, sequence: Sequence) -> None:
        request = self._request_of[sequence]
        self._advanced[request] = None
        try:
            stop = request.read_token(sequence)
        except Exception as error:
            self.scheduler.fail(sequence, failure("detokenising", error))
        else:
            if stop:
                self.scheduler.finish(sequence, Finish("stop", stop))

    def _take_advanced(self) -> list[RequestState]:
        for sequence in self.scheduler.take_failed():
            if request := self._request_of.get(sequence):  # unless another of its answers failed
                self._end_failed(request, sequence)
        advanced = list(self._advanced)
        self._advanced.clear()
        for request in advanced:
            if not request.finished and self._has_ended(request):
                self._retire(request)
        self.free_unused()
        return advanced

    def _end_failed(self, request: RequestState, sequence: Sequence) -> None:
        """End a request with the error of one of its answers."""
        assert sequence.finish is not None
        finish = sequence.finish
        if finish is NOT_FINITE and sequence.mix:
            names = quote_names(request.lora_request)
            message = f"the logits have overflowed to NaN or infinity with adapter {names}"
            finish = Finish("error", message, is_user_error=True)
        self.fail(request, finish)
        self._advanced[request] = None

    def _has_ended(self, request: RequestState) -> bool:
        """Whether all of its answers have ended. Each one that has is looked at only once."""
        unfinished = self._unfinished[request]
        while unfinished and unfinished[-1].finish:
            unfinished.pop()
        return not unfinished

    def _retire(self, request: RequestState) -> None:
        request.finished = True
        self.adapters.release(request.lease)
        del self._unfinished[request]
        for sequence in request.sequences:
            del self._request_of[sequence]
            for name in request.adapter_names() if sequence.acceptance.num_drafts else ():
                self.acceptance[name] = (
                    self.acceptance.get(name, Acceptance()) + sequence.acceptance
                )
