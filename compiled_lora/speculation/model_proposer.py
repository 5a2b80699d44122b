"""Drafts with a second model, which has its own KV cache under the target's page numbers."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.inputs import StepInputs
from ..runner.model_runner import ModelRunner
from ..scheduler.plan import Chunk, Sample, StateRoute, StepPlan, placeholder
from .proposer import Draft, DraftRequest


class ModelProposer:
    """Proposes a draft model's likeliest tokens, and waits for the device once to read them.

    The model runs only when it is asked for drafts, and then first catches up on what it missed.
    """

    token_shift = 0
    """The row at position p takes token p + `token_shift`."""

    def __init__(self, runner: ModelRunner, target_vocab_size: int) -> None:
        self.runner = runner
        self.max_model_len = runner.limits.max_model_len
        self.has_state = runner.decoder.has_state
        self._target_vocab_size = target_vocab_size

    @torch.inference_mode()
    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        # By the index of the request, for as long as that wants more drafts.
        chunks = dict(enumerate(self._catch_up([self._missed(request) for request in requests])))
        rounds: list[Tensor] = []
        owners: list[int] = []
        hidden_states = None
        while chunks:
            token_ids, hidden_states = self._next_tokens(list(chunks.values()), hidden_states)
            rounds.append(token_ids)
            owners += chunks
            chunks = {
                owner: _following(chunk, [placeholder(index)], requests[owner].scratch_slot)
                for index, (owner, chunk) in enumerate(chunks.items())
                if requests[owner].num_drafts > len(rounds)
            }
        drafts: list[list[int]] = [[] for _ in requests]
        for owner, token_id in zip(owners, torch.cat(rounds).tolist(), strict=True):
            drafts[owner].append(token_id)
        return [
            Draft(own, self.num_reusable_tokens(r)) for own, r in zip(drafts, requests, strict=True)
        ]

    def _missed(self, request: DraftRequest) -> Chunk:
        token_ids = request.token_ids[request.num_computed_tokens + self.token_shift :]
        # Any token will do in place of one that only the target or its adapter has.
        known = np.minimum(token_ids, self.runner.decoder.spec.vocab_size - 1).tolist()
        start = request.num_computed_tokens
        source_slot = request.kept_slot if start else 0
        return _chunk(known, start, request.pages, source_slot, request.kept_slot)

    def _catch_up(self, chunks: list[Chunk]) -> list[Chunk]:
        """Run the chunks' starts, in order, until what is left of them fits one step."""
        max_tokens = self.runner.limits.max_num_batched_tokens
        while sum(len(chunk.token_ids) for chunk in chunks) > max_tokens:
            room = max_tokens
            starts = []
            for index, chunk in enumerate(chunks):
                if count := min(len(chunk.token_ids) - 1, room):
                    first, slot = chunk.token_ids[:count], _final_slot(chunk)
                    source_slot = chunk.states.source_slot
                    starts.append(
                        _chunk(first, chunk.first_position, chunk.pages, source_slot, slot)
                    )
                    chunks[index] = _following(starts[-1], chunk.token_ids[count:], slot)
                    room -= count
            self.runner.forward(StepPlan(starts), functools.partial(self.complete_inputs, None))
        return chunks

    def _next_tokens(
        self, chunks: Sequence[Chunk], previous: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The token after each chunk, and the hidden state that it came from."""
        ends = itertools.accumulate(len(chunk.token_ids) for chunk in chunks)
        plan = StepPlan(chunks, [Sample(end - 1) for end in ends])
        output = self.runner.forward(plan, functools.partial(self.complete_inputs, previous))
        hidden_states, logits = self.runner.compute_logits(output, output.inputs.sample_rows)
        token_ids = self.choose(logits)
        self.runner.buffers.previous_token_ids[: len(token_ids)] = token_ids
        return token_ids, hidden_states

    # A subclass may override these.

    def complete_inputs(self, previous: Tensor | None, inputs: StepInputs) -> None:
        """Add to a step's inputs. `previous` is the hidden states of the round before, if any."""

    def choose(self, logits: Tensor) -> Tensor:
        """Each row's likeliest token, in the target's vocabulary."""
        return logits[:, : self._target_vocab_size].argmax(dim=-1)

    def num_reusable_tokens(self, request: DraftRequest) -> int:
        """How many positions need not run again, if every draft is accepted."""
        # A state is kept from before the drafts, since it cannot be rewound.
        return len(request.token_ids) + (0 if self.has_state else request.num_drafts - 1)


def _chunk(
    token_ids: Sequence[int], start: int, pages: Sequence[int], source_slot: int, final_slot: int
) -> Chunk:
    states = StateRoute(source_slot, {start + len(token_ids): final_slot})
    return Chunk(token_ids, start, pages, states=states)


def _final_slot(chunk: Chunk) -> int:
    (slot,) = chunk.states.saves.values()
    return slot


def _following(chunk: Chunk, token_ids: Sequence[int], final_slot: int) -> Chunk:
    """The chunk of the same sequence that has these tokens next."""
    start = chunk.first_position + len(chunk.token_ids)
    return _chunk(token_ids, start, chunk.pages, _final_slot(chunk), final_slot)
