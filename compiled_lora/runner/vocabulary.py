"""Applies adapters' own embeddings and heads, around the graphs, so that others pay nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters.adapter import Placement
from ..adapters.store.device_pool import DevicePool
from ..model.decoder import Decoder
from ..model.inputs import StepInputs, resolve_placeholders
from ..scheduler.plan import VocabularyEdit


class EditedRows(NamedTuple):
    """Rows of logits, and the adapter whose vocabulary they have."""

    placement: Placement
    rows: slice


def embed(decoder: Decoder, pool: DevicePool, edit: VocabularyEdit, inputs: StepInputs) -> None:
    """Give an edit's rows their embeddings, in the step's inputs."""
    table = decoder.embedding_weight
    token_ids = resolve_placeholders(inputs.token_ids[edit.rows], inputs.previous_token_ids)
    x = table[token_ids.clamp(max=len(table) - 1)]
    for placement, scale in edit.adapters:
        own = pool.vocabulary(placement)
        if own.embedding_ids is not None and own.embedding_rows is not None:
            index = torch.searchsorted(own.embedding_ids, token_ids.int())
            index.clamp_(max=len(own.embedding_ids) - 1)
            has_row = own.embedding_ids[index] == token_ids
            x = torch.where(has_row[:, None], own.embedding_rows[index], x)
        if own.embedding_a is not None and own.embedding_b is not None:
            x = x.add(
                decoder.linear(own.embedding_a[token_ids], own.embedding_b, None), alpha=scale
            )
        if own.embedding_gain is not None:
            x = torch.addcmul(x, x, own.embedding_gain)
    inputs.inputs_embeds[edit.rows] = x
    inputs.uses_inputs_embeds[edit.rows].fill_(1)


def edit_logits(
    decoder: Decoder,
    pool: DevicePool,
    edits: Sequence[EditedRows],
    hidden_states: Tensor,
    logits: Tensor,
) -> Tensor:
    """The logits, with each edit's own tokens. A token that a row lacks gets -inf."""
    widest = max((edit.placement.adapter.vocab_size or 0 for edit in edits), default=0)
    if (num_missing := widest - logits.shape[1]) > 0:
        # In sixteens, so that the rows stay aligned as they were when the sampler was built.
        logits = F.pad(logits, (0, num_missing + -num_missing % 16), value=-torch.inf)
    for placement, rows in edits:
        own = pool.vocabulary(placement)
        if own.head_ids is not None and own.head_rows is not None:
            own_logits = decoder.head_with(hidden_states[rows], own.head_rows, own.head_bias)
            logits[rows].index_copy_(1, own.head_ids.long(), own_logits)
        logits[rows, placement.adapter.vocab_size :].fill_(-torch.inf)
    return logits
