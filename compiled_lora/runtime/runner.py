"""Launches a plan without waiting for the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters.pool import TilePool
from ..compiler.graphs import Captured, Recorder
from ..compiler.program import Attend, Program
from ..decoding.logprobs import PendingLogprobs, start_logprobs
from ..decoding.sample import sample
from ..model.decoder import Decoder
from ..step import Edit, Limits, Plan, Result, Score
from ..transfer import to_device, to_host
from . import vocabulary
from .graph_table import GraphKey, GraphTable
from .staging import Shape, Staged, Staging


class Launched(NamedTuple):
    """A step that may still be running. Its tensors are on the host, and filled when it ends."""

    done: torch.cuda.Event | None
    tokens: Tensor | None
    logprobs: PendingLogprobs | None
    scores: Sequence[Sequence[PendingLogprobs]]

    def result(self) -> Result:
        if self.done is not None:
            self.done.synchronize()
        return Result(
            [] if self.tokens is None else self.tokens.tolist(),
            [] if self.logprobs is None else self.logprobs.read(),
            [[row for chunk in chunks for row in chunk.read()] for chunks in self.scores],
        )


class Runner:
    """Owns the KV cache and the adapter pool, which `limits` sizes."""

    def __init__(
        self, decoder: Decoder, limits: Limits, programs: Mapping[str, Program] | None = None
    ) -> None:
        self.decoder = decoder
        self.limits = limits
        self._staging = Staging(limits, decoder.targets.embedding.weight)
        sites = len(decoder.targets.sites)
        self.pool = TilePool(limits.pool_size, sites, decoder.dtype, decoder.device)
        decoder.attach_pool(self.pool.tiles, self.pool.table)
        decoder.allocate_cache(limits.pages + 1)
        self._body: Callable[..., Tensor] = decoder.body
        self._head: Callable[..., Tensor] = decoder.head
        if programs:
            state = decoder.state()
            self._body, self._head = programs["body"].bound(state), programs["head"].bound(state)
        self._table = GraphTable(limits)
        self._graphs: dict[GraphKey, Captured] = {}

    @torch.inference_mode()
    def capture_graphs(self, recorder: Recorder, plan: Plan) -> int:
        """Fill the graph table. `plan` is one token, of which only the shapes matter."""
        for key in self._table.keys():  # noqa: SIM118 (not a dict)
            inputs = self._staging.stage(plan, key.shape, pad_decodes=key.whole).inputs

            def step(attend: Attend, inputs: Any = inputs, whole: bool = key.whole) -> Any:
                if not whole:
                    return [self._body(attend, **inputs)]
                hidden, spans = self._body(**inputs), inputs["spans"]
                return [hidden, self._head(hidden=hidden, spans=spans, scales=inputs["scales"])]

            self._graphs[key] = recorder.capture(step, inputs)
        return sum(len(captured.graphs) for captured in self._graphs.values())

    def stage(self, plan: Plan) -> tuple[Staged, GraphKey | None]:
        """Put the plan's adapters and inputs on the device, padded for its graph if it has one."""
        self.pool.select(plan.adapters)
        tokens = sum(len(span.tokens) for span in plan.spans)
        shape = Shape(tokens, sum(placement.adapter.tiles for placement in plan.adapters))
        decode_only = tokens == len(plan.spans) == len(plan.samples) and not plan.scores
        key = self._table.find(shape, decode_only) if self._graphs else None
        staged = self._staging.stage(plan, key.shape if key else shape)
        # After the inputs, which would otherwise queue behind them for the copy engine.
        self.pool.upload(plan.uploads)
        self.pool.wait_for(plan.adapters)
        for edit in plan.edits:
            vocabulary.embed(self.decoder, self.pool, edit, staged.inputs)
        return staged, key

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        (inputs, sample_rows), key = self.stage(plan)
        hidden, *logits = self._graphs[key].replay(inputs) if key else [self._body(**inputs)]

        def logits_of(rows: Tensor, edits: Sequence[tuple[Edit, slice]]) -> Tensor:
            if logits:
                own, shared = hidden, logits[0][: len(rows)]
            else:
                own, spans = hidden.index_select(0, rows), inputs["spans"].index_select(0, rows)
                shared = self._head(hidden=own, spans=spans, scales=inputs["scales"])
            return vocabulary.edit_logits(self.decoder, self.pool, edits, own, shared)

        scores = [self._score(plan, score, logits_of) for score in plan.scores]
        tokens, logprobs = None, None
        if plan.samples:
            edits = [(e, e.samples) for e in plan.edits if e.samples.stop > e.samples.start]
            tokens, logprobs = self._sample(plan, logits_of(sample_rows, edits))
        done = torch.cuda.current_stream().record_event() if hidden.is_cuda else None
        return Launched(done, tokens, logprobs, scores)

    def _sample(self, plan: Plan, logits: Tensor) -> tuple[Tensor, PendingLogprobs | None]:
        tokens = sample(logits, plan.samples, self._staging.sampled)
        self._staging.sampled[: len(tokens)] = tokens
        tops = [s.params.logprobs for s in plan.samples if s.params.logprobs is not None]
        return to_host(tokens), start_logprobs(logits, tokens, max(tops)) if tops else None

    def _score(
        self, plan: Plan, score: Score, logits_of: Callable[..., Tensor]
    ) -> list[PendingLogprobs]:
        """In chunks no larger than a step's samples, for which memory is set aside."""
        targets = to_device(list(score.targets), torch.int64, self.decoder.device)
        rows = torch.arange(score.row, score.row + len(targets), device=targets.device)
        size = self.limits.step_sequences
        edits = [(e, slice(None)) for e in plan.edits if e.rows.start <= score.row < e.rows.stop]
        return [
            start_logprobs(logits_of(chunk, edits), expected, score.top)
            for chunk, expected in zip(rows.split(size), targets.split(size), strict=True)
        ]
