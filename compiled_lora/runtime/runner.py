"""Launches a plan without waiting for the device."""

import dataclasses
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
from ..ops.collectives import communicating
from ..ranks.group import Group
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


class Forward(NamedTuple):
    """The body's run over a plan. Valid until the next, of this model or its draft."""

    inputs: Mapping[str, Tensor]
    sample_rows: Tensor
    rows: int
    """Without padding."""
    hidden: Tensor
    logits: Tensor | None
    """Of every row, if the step's graph includes the head."""


class Runner:
    """Owns the KV cache and the adapter pool, which `limits` sizes."""

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        programs: Mapping[str, Program] | None = None,
        group: Group | None = None,
    ) -> None:
        """With a `group`, all its ranks must capture and launch the same plans in one order."""
        self.decoder, self._group = decoder, group
        self.limits = limits
        self._staging = Staging(limits, decoder.targets.embedding.weight)
        self.sampled = self._staging.sampled
        self.keep_taps: Callable[[Tensor, Tensor], None] | None = None
        """Is given each step's slots, and the decoder's taps for them."""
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
                output, spans = self._body(**inputs), inputs["spans"]
                hidden = output[:, : self.decoder.width].contiguous()
                return [output, self._head(hidden=hidden, spans=spans, scales=inputs["scales"])]

            with communicating(self._group):
                self._graphs[key] = recorder.capture(step, inputs)
        self.limits = dataclasses.replace(self.limits, padded_sizes=self._table.mixed_sizes)
        return sum(len(captured.graphs) for captured in self._graphs.values())

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def stage(self, plan: Plan) -> tuple[Staged, GraphKey | None]:
        """Put the plan's adapters and inputs on the device, padded for its graph if it has one."""
        self.pool.select(plan.adapters)
        tokens = sum(len(span.tokens) for span in plan.spans)
        shape = Shape(tokens, sum(placement.adapter.tiles for placement in plan.adapters))
        decode_only = self._staging.only_decodes(plan) and not plan.scores
        key = self._table.find(shape, decode_only) if self._graphs else None
        staged = self._staging.stage(plan, key.shape if key else shape)
        # After the inputs, which would otherwise queue behind them for the copy engine.
        self.pool.upload(plan.uploads)
        self.pool.wait_for(plan.adapters)
        for edit in plan.edits:
            vocabulary.embed(self.decoder, self.pool, edit, staged.inputs)
        return staged, key

    def forward(
        self, plan: Plan, fill: Callable[[Mapping[str, Tensor]], None] | None = None
    ) -> Forward:
        """`fill` may add to the inputs once they are on the device."""
        (inputs, sample_rows), key = self.stage(plan)
        if fill:
            fill(inputs)
        output, *logits = self._graphs[key].replay(inputs) if key else [self._body(**inputs)]
        rows, width = sum(len(span.tokens) for span in plan.spans), self.decoder.width
        if self.keep_taps:
            self.keep_taps(inputs["slots"][:rows], output[:rows, width:])
        return Forward(inputs, sample_rows, rows, output[:, :width], logits[0] if logits else None)

    def logits(self, forward: Forward, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states and logits of these rows, which are in order."""
        inputs, _, count, hidden, logits = forward
        if logits is not None and len(rows) == count:
            return hidden[:count], logits[:count]
        hidden = hidden.index_select(0, rows)
        if logits is not None:
            return hidden, logits.index_select(0, rows)
        spans = inputs["spans"].index_select(0, rows)
        return hidden, self._head(hidden=hidden, spans=spans, scales=inputs["scales"])

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        with communicating(self._group):
            return self._launch(plan)

    def _launch(self, plan: Plan) -> Launched:
        forward = self.forward(plan)

        def logits_of(rows: Tensor, edits: Sequence[tuple[Edit, slice]]) -> Tensor:
            hidden, shared = self.logits(forward, rows)
            return vocabulary.edit_logits(self.decoder, self.pool, edits, hidden, shared)

        scores = [self._score(plan, score, logits_of) for score in plan.scores]
        tokens, logprobs = None, None
        if plan.samples:
            edits = [(e, e.samples) for e in plan.edits if e.samples.stop > e.samples.start]
            tokens, logprobs = self._sample(plan, logits_of(forward.sample_rows, edits))
        done = torch.cuda.current_stream().record_event() if forward.hidden.is_cuda else None
        return Launched(done, tokens, logprobs, scores)

    def _sample(self, plan: Plan, logits: Tensor) -> tuple[Tensor, PendingLogprobs | None]:
        tokens = sample(logits, plan.samples, self.sampled)
        if self._group:
            self._group.broadcast(tokens)
        self.sampled[: len(tokens)] = tokens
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
