"""Adapters' own embeddings and heads. Plain PyTorch around the graphs, so others pay nothing."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters.pool import TilePool
from ..model.decoder import Decoder, resolve_tokens
from ..step import Edit


def embed(decoder: Decoder, pool: TilePool, edit: Edit, inputs: Mapping[str, Tensor]) -> None:
    """Give the edit's rows their embeddings, in the step's inputs."""
    table = decoder.targets.embedding.weight
    tokens = resolve_tokens(inputs["token_ids"][edit.rows], inputs["sampled"])
    x = table[tokens.clamp(max=len(table) - 1)]
    for placement, scale in edit.adapters:
        blocks = pool.blocks(placement)
        if (ids := blocks.get("embedding.ids")) is not None:
            at = torch.searchsorted(ids, tokens.int()).clamp_(max=len(ids) - 1)
            x = torch.where((ids[at] == tokens)[:, None], blocks["embedding.rows"][at], x)
        if "embedding.a" in blocks:
            x = torch.addmm(x, blocks["embedding.a"][tokens], blocks["embedding.b"].T, alpha=scale)
        if "embedding.gain" in blocks:
            x = torch.addcmul(x, x, blocks["embedding.gain"])
    inputs["embeddings"][edit.rows] = x
    inputs["is_embedded"][edit.rows].fill_(1)


def edit_logits(
    decoder: Decoder,
    pool: TilePool,
    edits: Sequence[tuple[Edit, slice]],
    hidden: Tensor,
    logits: Tensor,
) -> Tensor:
    """Each edit comes with its rows of `logits`. A token that a row lacks gets -inf."""
    sizes = [edit.adapters[0][0].adapter.vocab_size or 0 for edit, _ in edits]
    if (missing := max(sizes, default=0) - logits.shape[1]) > 0:
        logits = F.pad(logits, (0, missing), value=-torch.inf)
    for (edit, rows), size in zip(edits, sizes, strict=True):
        blocks = pool.blocks(edit.adapters[0][0])
        if "head.ids" in blocks:
            own = decoder.head_with(hidden[rows], blocks["head.rows"], blocks.get("head.bias"))
            logits[rows].index_copy_(1, blocks["head.ids"].long(), own)
        logits[rows, size:].fill_(-torch.inf)
    return logits
