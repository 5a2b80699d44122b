"""The step loop: schedule a plan, launch it, and commit the result of the step before."""

import contextlib
import dataclasses
import random
from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import NamedTuple

import torch

from .adapters.store import AdapterStore
from .config import EngineConfig
from .errors import AdapterError
from .generation import Generation, Submission
from .intake import Intake
from .model import load
from .outputs import RequestOutput
from .request import Adapters, Prompt, SamplingParams, scaled_requests
from .runtime.runner import Launched
from .runtime.startup import start
from .scheduling.scheduler import Scheduler
from .scheduling.sequence import Sequence
from .stats import CompileStats
from .step import Mix


class Request(NamedTuple):
    request_id: str
    prompt: Prompt
    params: SamplingParams
    adapters: Adapters


class Engine:
    """`LLM.llm_engine`. Use it from one thread at a time."""

    _launched: Launched | None

    def __init__(self, config: EngineConfig, stats: CompileStats) -> None:
        self._config = config
        self._device = load.choose_device(config.device)
        with self._on_device():
            with stats.phase("load config and tokenizer"):
                model_config = load.load_config(config)
                tokenizer = None if config.skip_tokenizer_init else load.load_tokenizer(config)
            self._runner = start(config, model_config, self._device, stats)
        decoder, limits = self._runner.decoder, self._runner.limits
        self._intake = Intake(tokenizer, decoder.vocab_size, limits.sequence_tokens)
        self._eos_tokens = load.eos_tokens(decoder.model, tokenizer)
        self._adapters = AdapterStore(decoder.linears)
        self._seeds = random.Random(config.seed)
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
        submissions = [Submission(*self._intake.prompt(r.prompt), r.adapters) for r in requests]
        all_params = [self._intake.params(request.params) for request in requests]
        mixes = self._load_mixes([request.adapters for request in requests])
        for request, submission, params, mix in zip(
            requests, submissions, all_params, mixes, strict=True
        ):
            sequences = self._sequences(submission.token_ids, params, mix)
            generation = Generation(
                request.request_id, submission, sequences, self._intake.tokenizer
            )
            self._generations[request.request_id] = generation
            for sequence in sequences:
                self._owners[sequence] = generation
                self._scheduler.add(sequence)

    def _load_mixes(self, choices: Items[Adapters]) -> list[Mix]:
        parts = {choice: scaled for scaled, choice in ((scaled_requests(c), c) for c in choices)}
        wanted = [request for scaled in parts.values() for request, _ in scaled]
        if wanted and not self._config.enable_lora:
            raise AdapterError.refusing(repr(wanted[0].lora_name), ["enable_lora is False"])
        loaded = self._adapters.load(wanted)
        mixes = {}
        for choice, scaled in parts.items():
            mixes[choice] = tuple((loaded[lora.lora_int_id], scale) for lora, scale in scaled)
            name = " + ".join(repr(lora.lora_name) for lora, _ in scaled)
            self._scheduler.residency.check(mixes[choice], name)
        return [mixes[choice] for choice in choices]

    def _sequences(self, prompt: list[int], params: SamplingParams, mix: Mix) -> list[Sequence]:
        seed = self._seeds.getrandbits(63) if params.seed is None else int(params.seed)
        return [
            Sequence(
                prompt,
                # The first answer scores the prompt for all.
                dataclasses.replace(params, prompt_logprobs=None) if index else params,
                mix,
                max_length=self._intake.max_length,
                eos_tokens=self._eos_tokens,
                seed=seed + index,
            )
            for index in range(params.n)
        ]

    def _advance(self) -> list[Generation]:
        try:
            previous, plan = self._launched, self._scheduler.schedule()
            with self._on_device():
                self._launched = self._runner.launch(plan) if plan else None
            return self._commit(previous) if previous else []
        except BaseException:
            # An interrupted step leaves pages promised but unwritten, so none can be trusted.
            self._reset()
            raise

    def _commit(self, launched: Launched) -> list[Generation]:
        advanced: dict[Generation, None] = {}
        for sequence in self._scheduler.commit(launched.result()):
            generation = self._owners[sequence]
            if stop := generation.read_token(sequence):
                self._scheduler.finish(sequence, "stop", stop)
            advanced[generation] = None
        for generation in advanced:
            if generation.finished:
                self._forget(generation)
        return list(advanced)

    def _forget(self, generation: Generation) -> None:
        del self._generations[generation.request_id]
        for sequence in generation.sequences:
            del self._owners[sequence]

    def _reset(self) -> None:
        prefix_caching = self._config.enable_prefix_caching
        self._scheduler = Scheduler(self._runner.limits, prefix_caching=prefix_caching)
        self._generations: dict[str, Generation] = {}
        self._owners: dict[Sequence, Generation] = {}
        self._launched = None

    def _close(self) -> None:
        """Let go of the device's memory, even if a caller still holds this object."""
        self._reset()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        del self._runner, self._adapters

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self._device.index if self._device.type == "cuda" else -1)
