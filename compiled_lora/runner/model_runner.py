"""Launches a step's plan on one device, without waiting for that device."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..adapters.store.device_pool import DevicePool
from ..api.stats import CompileStats
from ..compiler.capture import Captured, GraphRecorder
from ..compiler.program import BoundaryHook, Program
from ..kv_cache.storage import ForkCopier, allocate_kv_cache
from ..model.decoder import Decoder
from ..model.inputs import HeadInputs, StepInputs
from ..ops.collectives import Communicator, communicating
from ..ops.invariance import batch_invariant
from ..sampling.pending import PendingSamples
from ..sampling.sampler import Sampled, Sampler
from ..scheduler.limits import Limits
from ..scheduler.plan import Bitmasks, PromptScore, StepPlan, StepResult
from ..utils.transfer import to_device
from . import vocabulary
from .cuda_graphs import MANY_TOKENS, GraphDispatcher, GraphKey
from .images import ImageEncoder
from .input_buffers import InputBuffers, StepShape
from .pooling import PendingPooled, start_pooling
from .vocabulary import EditedRows


class Programs(NamedTuple):
    """A decoder's two functions, compiled."""

    body: Program
    head: Program


class RankCommunicator(Communicator, Protocol):
    """What a step needs of the other ranks: the ops' collectives, and rank 0's tokens."""

    def broadcast(self, tensor: Tensor) -> None: ...


class ForwardOutput(NamedTuple):
    """The body's run over a plan. Valid until the next, of this model or of its draft."""

    inputs: StepInputs
    num_rows: int
    """Without padding."""
    hidden_states: Tensor
    is_by_sample: bool
    """Whether `hidden_states` has a row for each sample, since the last layer left the rest out."""
    logits: Tensor | None
    """Of every row, if the step's graph includes the head."""
    sampled: Sampled | None
    """If the graph has drawn the samples too."""


class PendingStep(NamedTuple):
    """A step that may still be running. Its tensors are on the host, and filled when it ends."""

    done: torch.cuda.Event | None
    samples: PendingSamples | None
    prompt_logprobs: Sequence[Sequence[PendingSamples]]
    pooled: PendingPooled | None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        prompt_logprobs = [
            [row for part in parts for row in part.read_logprobs().values()]
            for parts in self.prompt_logprobs
        ]
        if self.samples is None:
            result = StepResult([], prompt_logprobs=prompt_logprobs)
        else:
            result = self.samples.read(prompt_logprobs)
        return dataclasses.replace(result, pooled=self.pooled.read()) if self.pooled else result


class _Backlog(NamedTuple):
    """The graphs that may not have been captured yet, and what that takes."""

    keys: Sequence[GraphKey]
    recorder: GraphRecorder
    plan: StepPlan
    stats: CompileStats


class ModelRunner:
    """Runs one decoder, and owns its device memory: the inputs, KV cache and adapter pool.

    With a `communicator`, all its ranks must capture and execute the same plans in one order.
    """

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        programs: Programs | None = None,
        communicator: RankCommunicator | None = None,
        *,
        is_draft: bool = False,
        processes_logprobs: bool = False,
    ) -> None:
        """A draft model has no sampler, and only runs `forward`."""
        self.decoder = decoder
        self.limits = limits
        self.buffers = InputBuffers(
            limits,
            decoder.embedding_weight,
            has_state=decoder.has_state,
            images=decoder.spec.images,
        )
        self.pool = DevicePool(
            limits.pool.size, len(decoder.lora_sites), decoder.dtype, decoder.device
        )
        self.images = ImageEncoder(decoder, self.pool) if decoder.tower else None
        self.cuda_graphs: dict[GraphKey, Captured] = {}
        self.on_aux_hidden_states: Callable[[Tensor, Tensor], None] | None = None
        """Is given each step's slots, and the hidden states of the `aux_layers` for them."""
        self._dispatcher = GraphDispatcher(limits)
        self._backlog: _Backlog | None = None
        self._communicator = communicator
        self._sampler = None
        if not is_draft:
            self._sampler = Sampler(
                decoder.spec.vocab_size,
                limits.num_count_slots,
                self.buffers.previous_token_ids,
                processes_logprobs=processes_logprobs,
            )

        kv_cache = allocate_kv_cache(
            decoder.kv_cache_specs(),
            decoder.page_layout,
            limits.num_pages,
            limits.num_state_slots,
            decoder.page_dtype,
            decoder.device,
            decoder.kv_scales,
        )
        self.fork_copier = ForkCopier(kv_cache, limits.num_pages)
        decoder.bind(kv_cache, self.pool.storage, self.pool.tile_table)
        self._programs = None
        if programs:
            state = decoder.state()
            self._programs = Programs(programs.body.bound(state), programs.head.bound(state))

    def execute(self, plan: StepPlan) -> PendingStep:
        """Launch a whole step: the model, the prompts' scores and the samples."""
        return self.execute_model(plan)({})

    @torch.inference_mode()
    def execute_model(self, plan: StepPlan) -> Callable[[Bitmasks], PendingStep]:
        """Launch a step up to its logits. What this returns launches the rest."""
        assert self._sampler is not None
        if plan.count_updates:
            self._sampler.counts.update(plan.count_updates)
        with self._running_ops():
            output = self.forward(plan)
            if plan.forks:
                self.fork_copier.copy(plan.forks)
            scores = [self._score_prompt(plan, output, score) for score in plan.prompt_scores]
            pooled = self._start_pooling(plan, output) if plan.poolings else None
            is_drawn = output.sampled is not None or not plan.samples
            logits = output.logits if is_drawn else self._sample_logits(plan, output)

        @torch.inference_mode()
        @self._running_ops()
        def sample(bitmasks: Bitmasks) -> PendingStep:
            samples = self._sample(plan, output, logits, bitmasks) if plan.samples else None
            is_cuda = output.hidden_states.is_cuda
            done = torch.cuda.current_stream().record_event() if is_cuda else None
            return PendingStep(done, samples, scores, pooled)

        return sample

    def forward(
        self, plan: StepPlan, complete_inputs: Callable[[StepInputs], None] | None = None
    ) -> ForwardOutput:
        """Run the body. `complete_inputs` may fill in those that do not come from the host."""
        shape = StepShape.of(plan)
        key = self._find_graph(plan, shape)
        is_by_sample = self._selects_rows(key.shape if key else shape)
        if is_by_sample and (plan.prompt_scores or any(chunk.is_summed for chunk in plan.chunks)):
            key, is_by_sample = None, False  # those need every row
        settings = self._settings_for_graph(plan) if key and key.is_full else None
        inputs = self.prepare_inputs(plan, key.shape if key else shape, settings)
        if complete_inputs:
            complete_inputs(inputs)
        logits = sampled = None
        if key is None:
            rows = self.buffers.padded_sample_rows(shape) if is_by_sample else None
            output = self._body(inputs, rows=rows)
        elif key.is_full:
            output, logits, *tables = self.cuda_graphs[key].replay(inputs._asdict())
            sampled = None if settings is None else Sampled(*tables)
        else:
            (output,) = self.cuda_graphs[key].replay(inputs._asdict())
        hidden_size = self.decoder.spec.hidden_size
        if self.on_aux_hidden_states:
            used = slice(shape.num_tokens)
            self.on_aux_hidden_states(inputs.slot_mapping[used], output[used, hidden_size:])
        hidden_states = output[:, :hidden_size]
        return ForwardOutput(inputs, shape.num_tokens, hidden_states, is_by_sample, logits, sampled)

    def prepare_inputs(
        self, plan: StepPlan, shape: StepShape, sample_settings: NDArray[np.float64] | None = None
    ) -> StepInputs:
        """Put a plan's adapters and inputs on the device, padded to this shape."""
        placements = [each.placement for each in plan.adapters]
        self.pool.select(placements)
        inputs = self.buffers.write(plan, shape, sample_settings=sample_settings)
        # After the inputs, which would otherwise queue behind them for the copy engine.
        self.pool.upload(plan.uploads)
        self.pool.wait_for(placements)
        for edit in plan.vocabulary_edits:
            vocabulary.embed(self.decoder, self.pool, edit, inputs)
        if plan.images and self.images:
            self.images.fill(plan.images, inputs)
        return inputs

    def compute_logits(self, output: ForwardOutput, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states and the logits of these rows, which are in order.

        If the output `is_by_sample`, they must be the samples' rows.
        """
        if output.logits is not None and len(rows) == output.num_rows:
            return output.hidden_states[: len(rows)], output.logits[: len(rows)]
        if output.is_by_sample:
            hidden_states = output.hidden_states[: len(rows)].contiguous()
        else:
            hidden_states = output.hidden_states.index_select(0, rows)
        if output.logits is not None:
            return hidden_states, output.logits.index_select(0, rows)
        tile_spans = output.inputs.tile_spans.index_select(0, rows)
        return hidden_states, self._head(
            HeadInputs(hidden_states, tile_spans, output.inputs.tile_scales)
        )

    def capture_graphs(self, recorder: GraphRecorder, plan: StepPlan, stats: CompileStats) -> None:
        """Run steps in graphs from now on. `plan` is any of one token.

        Only the largest are captured here, which sets aside the memory that all will share. The
        others wait for a step that needs them, or for `capture_remaining_graphs`.
        """
        self._backlog = _Backlog(self._dispatcher.keys_to_capture(), recorder, plan, stats)
        self._capture(self._dispatcher.largest_keys())
        self.limits = dataclasses.replace(
            self.limits, padded_sizes=self._dispatcher.piecewise_sizes
        )

    def capture_remaining_graphs(self) -> None:
        """Capture all that `capture_graphs` has left, so that no step will wait for one."""
        if self._backlog:
            self._capture(self._backlog.keys)
            self._backlog = None

    def synchronize(self) -> None:
        """Wait for the device. If it has failed for good, this raises."""
        if self.decoder.device.type == "cuda":
            torch.cuda.synchronize(self.decoder.device)

    @contextlib.contextmanager
    def _running_ops(self) -> Iterator[None]:
        """Tell the ops what their arguments do not."""
        with communicating(self._communicator), batch_invariant(self.decoder.is_batch_invariant):
            yield

    def _find_graph(self, plan: StepPlan, shape: StepShape) -> GraphKey | None:
        if not self.cuda_graphs:
            return None
        is_decode_only = self.buffers.is_decode_only(plan) and not plan.prompt_scores
        key = self._dispatcher.find(shape, is_decode_only=is_decode_only)
        # A request that runs alone needs two or three graphs. A batch passes through most sizes.
        if len(plan.chunks) > 1:
            self.capture_remaining_graphs()
        elif key and key not in self.cuda_graphs:
            self._capture([key])
        return key

    @torch.inference_mode()
    def _capture(self, keys: Sequence[GraphKey]) -> None:
        assert self._backlog is not None
        _, recorder, plan, stats = self._backlog
        with stats.phase("capture graphs"), recorder.stream(), self._running_ops():
            for key in (key for key in keys if key not in self.cuda_graphs):
                inputs = self.buffers.write(plan, key.shape, pad_decodes=key.is_full)
                step = functools.partial(self._step_to_capture, key, inputs)
                self.cuda_graphs[key] = recorder.capture(step, inputs._asdict())
                stats.graphs_captured += len(self.cuda_graphs[key].graphs)

    def _step_to_capture(
        self, key: GraphKey, inputs: StepInputs, break_graph: BoundaryHook
    ) -> list[Tensor]:
        if not key.is_full:
            is_by_sample = self._selects_rows(key.shape)
            rows = self.buffers.padded_sample_rows(key.shape) if is_by_sample else None
            return [self._body(inputs, break_graph, rows)]
        output = self._body(inputs)
        hidden_states = output[:, : self.decoder.spec.hidden_size].contiguous()
        logits = self._head(HeadInputs(hidden_states, inputs.tile_spans, inputs.tile_scales))
        if self._sampler is None:
            return [output, logits]
        sampled = self._sampler.sample_in_graph(logits, inputs.sample_settings, inputs.token_ids)
        return [output, logits, *sampled]

    def _selects_rows(self, shape: StepShape) -> bool:
        """Whether such a step runs only its samples' rows through the end of the last layer."""
        return (
            shape.num_tokens > max(MANY_TOKENS, self.limits.max_num_samples)
            and self._programs is not None
            and self._programs.body.can_select_rows
            and self._sampler is not None
            and not self.decoder.aux_layers
        )

    def _body(
        self,
        inputs: StepInputs,
        on_boundary: BoundaryHook | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        if self._programs is None:
            return self.decoder.body(inputs)
        return self._programs.body(inputs._asdict(), len(inputs.token_ids), on_boundary, rows)

    def _head(self, inputs: HeadInputs) -> Tensor:
        if self._programs is None:
            return self.decoder.head(inputs)
        return self._programs.head(inputs._asdict(), len(inputs.hidden_states))

    def _edited_logits(
        self, output: ForwardOutput, rows: Tensor, edits: Sequence[EditedRows]
    ) -> Tensor:
        hidden_states, logits = self.compute_logits(output, rows)
        return vocabulary.edit_logits(self.decoder, self.pool, edits, hidden_states, logits)

    def _settings_for_graph(self, plan: StepPlan) -> NDArray[np.float64] | None:
        """The samples' settings, if a full graph can draw them straight from its logits."""
        if self._sampler is None or plan.has_grammars or plan.vocabulary_edits:
            return None
        return self._sampler.settings_for_graph(plan.samples)

    def _sample_logits(self, plan: StepPlan, output: ForwardOutput) -> Tensor:
        edits = [
            EditedRows(edit.adapters[0].placement, edit.samples)
            for edit in plan.vocabulary_edits
            if edit.samples.stop > edit.samples.start
        ]
        return self._edited_logits(output, output.inputs.sample_rows, edits)

    def _sample(
        self, plan: StepPlan, output: ForwardOutput, logits: Tensor | None, bitmasks: Bitmasks
    ) -> PendingSamples:
        """`logits` has a row for each sample or, if the graph has drawn them, for each token."""
        assert self._sampler is not None
        assert logits is not None
        rows: Sequence[int]
        if output.sampled is None:
            sampled = self._sampler.sample(logits, plan.samples, output.inputs.token_ids, bitmasks)
            rows = range(len(plan.samples))
        else:
            sampled = output.sampled
            rows = [each.row for each in plan.samples]
        if self._communicator:
            self._communicator.broadcast(self.buffers.previous_token_ids[: len(rows)])
        return self._sampler.start_reading(sampled, plan.samples, logits, rows)

    def _start_pooling(self, plan: StepPlan, output: ForwardOutput) -> PendingPooled:
        return start_pooling(
            plan.poolings, output.hidden_states, self.pool, is_by_sample=output.is_by_sample
        )

    def _score_prompt(
        self, plan: StepPlan, output: ForwardOutput, score: PromptScore
    ) -> list[PendingSamples]:
        """Score in parts no larger than a step's samples, for whose logits memory is set aside."""
        assert self._sampler is not None
        token_ids = to_device(list(score.next_token_ids), torch.int64, self.decoder.device)
        rows = torch.arange(
            score.first_row, score.first_row + len(token_ids), device=token_ids.device
        )
        edits = [
            EditedRows(edit.adapters[0].placement, slice(None))
            for edit in plan.vocabulary_edits
            if edit.rows.start <= score.first_row < edit.rows.stop
        ]
        size = self.limits.max_num_seqs
        return [
            self._sampler.score(
                self._edited_logits(output, own_rows, edits), own_ids, score.num_logprobs
            )
            for own_rows, own_ids in zip(rows.split(size), token_ids.split(size), strict=True)
        ]
