"""The step loop: schedule a plan, launch it, and commit the result of the step before."""

import dataclasses
import gc
import logging
import random
from collections.abc import Iterable
from collections.abc import Sequence as Items

import torch

from . import collector
from .catalog import Catalog, Choice
from .config import EngineConfig
from .generation import Generation, Submission
from .intake import Intake
from .model import load
from .outputs import RequestOutput
from .request import Adapters, LoRARequest, Prompt, Request, SamplingParams
from .runtime.executor import Executor
from .scheduling.scheduler import Scheduler
from .scheduling.sequence import Sequence
from .stats import Acceptance, CompileStats
from .step import Adapter, Pending

logger = logging.getLogger(__name__)

_FETCH_WAIT = 0.02
"""Seconds that an idle step waits for an adapter, before new requests get a turn."""


class Engine:
    """`LLM.llm_engine`. Use it from one thread at a time, but for `add_lora` and `list_loras`."""

    _launched: Pending | None
    _pinned: frozenset[Adapter]

    def __init__(self, config: EngineConfig, stats: CompileStats) -> None:
        self._config = config
        with collector.paused_for_start_up():
            with stats.phase("load config and tokenizer"):
                model_config = load.load_config(config)
                tokenizer = None if config.skip_tokenizer_init else load.load_tokenizer(config)
            self._executor = Executor(config, model_config, stats)
        self._runner, self._speculation = self._executor.runner, self._executor.speculation
        decoder, limits = self._runner.decoder, self._runner.limits
        eos_tokens = load.eos_tokens(decoder.model)
        self._intake = Intake(tokenizer, decoder.vocab_size, limits.sequence_tokens, eos_tokens)
        self._catalog = Catalog(config, self._executor.targets, limits, tokenizer)
        self._seeds = random.Random(config.seed)
        self._acceptance: dict[str | None, Acceptance] = {}
        self._reset()

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: Adapters = None,
    ) -> None:
        self._submit([Request(request_id, prompt, params, lora_request)])

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests, which then give no more output. Ids that have finished are passed over."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if generation := self._generations.get(request_id):
                for sequence in generation.sequences:
                    self._scheduler.finish(sequence, "abort")
                self._forget(generation)
        self._tidy()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now. Another thread may keep calling `step` meanwhile.

        Returns False if its id is known and `load_inplace` is not set, so nothing was read.
        """
        if not isinstance(lora_request, LoRARequest):
            raise ValueError(f"add_lora takes a LoRARequest, not {lora_request!r}")
        is_read = lora_request.load_inplace or lora_request.lora_int_id not in self.list_loras()
        self._catalog.choose([lora_request])
        return is_read

    def remove_lora(self, lora_id: int) -> bool:
        """Forget an id, if it is known. Its memory is freed when its last request has ended."""
        is_known = self._catalog.remove(lora_id)
        self._tidy()
        return is_known

    def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter on the device and in host memory until it is removed."""
        self._catalog.pin(lora_id, (sequence.mix for sequence in self._owners))
        self._tidy()
        return True

    def list_loras(self) -> set[int]:
        return self._catalog.registry.ids()

    def has_unfinished_requests(self) -> bool:
        return bool(self._generations)

    def step(self) -> list[RequestOutput]:
        """Launch one step. Returns, whole so far, the requests that the step before advanced."""
        return [generation.output() for generation in self._advance()]

    def _submit(self, requests: Items[Request]) -> None:
        """Queue all of the requests or, if any is invalid, none."""
        for request in requests:
            if request.request_id in self._generations:
                raise ValueError(f"request {request.request_id!r} is already running")
        try:
            self._start(self._prepare(requests))
        finally:
            self._tidy()

    def _prepare(self, requests: Items[Request]) -> list[Generation]:
        """Read adapters, tokenise and check. Safe on any thread."""
        choices = self._catalog.choose([request.adapters for request in requests])
        return [self._generation(*pair) for pair in zip(requests, choices, strict=True)]

    def _start(self, generations: Items[Generation]) -> None:
        for generation in generations:
            self._generations[generation.request_id] = generation
            for sequence in generation.sequences:
                self._owners[sequence] = generation
                self._scheduler.add(sequence)

    def _generation(self, request: Request, choice: Choice) -> Generation:
        mix, leases, tokenizer = choice
        intake = self._intake.for_adapters(tokenizer, mix[0][0].vocab_size if mix else None)
        submission = Submission(*intake.prompt(request.prompt), request.adapters, leases)
        prompt, params = submission.token_ids, intake.params(request.params)
        seed = self._seeds.getrandbits(63) if params.seed is None else int(params.seed)
        sequences = [
            Sequence(
                prompt,
                # The first answer scores the prompt for all.
                dataclasses.replace(params, prompt_logprobs=None) if index else params,
                mix,
                max_length=intake.max_length,
                eos_tokens=intake.eos_tokens,
                seed=seed + index,
                grammar=grammar,
            )
            for index, grammar in enumerate(intake.grammars(request.json_schema, params))
        ]
        return Generation(request.request_id, submission, sequences, intake.tokenizer)

    @collector.paused()
    def _advance(self) -> list[Generation]:
        try:
            advanced: dict[Generation, None] = {}
            previous, is_early = self._launched, self._scheduler.needs_result()
            if is_early:
                self._commit(previous, advanced)
            with self._executor.on_device():
                plan = self._scheduler.schedule()
                self._launched = self._executor.launch(plan) if plan else None
            if not (plan or previous):
                self._scheduler.residency.wait_for_a_fetch(_FETCH_WAIT)
            for sequence in self._scheduler.end_failed():
                logger.error("%s", sequence.stop_reason)
                advanced[self._owners[sequence]] = None
            if not is_early:
                self._commit(previous, advanced)
            for generation in advanced:
                if generation.finished:
                    self._forget(generation)
            self._tidy()
            return list(advanced)
        except BaseException:
            # An interrupted step leaves pages promised but unwritten, so none can be trusted.
            self._reset()
            raise

    def _commit(self, launched: Pending | None, advanced: dict[Generation, None]) -> None:
        def read_token(sequence: Sequence) -> None:
            generation = self._owners[sequence]
            if stop := generation.read_token(sequence):
                self._scheduler.finish(sequence, "stop", stop)
            advanced[generation] = None

        if launched:
            self._scheduler.commit(launched.result(), read_token)

    def _forget(self, generation: Generation) -> None:
        del self._generations[generation.request_id]
        generation.release_adapters()
        for sequence in generation.sequences:
            del self._owners[sequence]
            for name in generation.adapter_names() if sequence.acceptance.num_drafts else ():
                self._acceptance[name] = sequence.acceptance + self._acceptance.get(
                    name, Acceptance()
                )

    def _readings(self) -> dict[str, float]:
        held = {
            "lora_adapters": len(self.list_loras()),
            "lora_host_bytes": self._catalog.tiers.host_bytes,
        }
        return self._scheduler.readings() | held

    def _tidy(self) -> None:
        """Bring the tiers and the pool in line with ids, which other threads may have changed."""
        catalog, residency = self._catalog, self._scheduler.residency
        retired = [catalog.registry.retired.popleft() for _ in range(len(catalog.registry.retired))]
        if (pinned := catalog.pinned()) != self._pinned:
            self._pinned = pinned
            catalog.tiers.pin(pinned)
            residency.pin(pinned)
        for adapter in retired:
            residency.drop(adapter)
            catalog.tiers.drop(adapter)
        if not self._generations:
            self._runner.pool.finish_uploads()

    def _reset(self) -> None:
        limits, prefix_caching = self._runner.limits, self._config.enable_prefix_caching
        self._scheduler = Scheduler(
            limits, self._catalog.tiers.fetch, self._speculation, prefix_caching=prefix_caching
        )
        self._pinned = frozenset()
        self._generations: dict[str, Generation] = {}
        self._owners: dict[Sequence, Generation] = {}
        self._launched = None

    def _close(self) -> None:
        """Let go of the device's memory, even if a caller still holds this object."""
        self._speculation = None
        self._reset()
        self._executor.close()
        self._catalog.tiers.close()
        del self._executor, self._runner, self._catalog
        gc.collect()
        torch.cuda.empty_cache()
