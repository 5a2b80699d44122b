"""Keeps, on the device, how often each penalised sequence has had each token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..ops.sample_tables import IN_OUTPUT, IN_PROMPT
from ..scheduler.plan import CountUpdate
from ..utils.transfer import to_device

_ALIGNMENT = 16
"""Of a row's length, so that one build of the kernel serves every vocabulary."""


def count_bytes(num_slots: int, vocab_size: int) -> int:
    return num_slots * _width(vocab_size) * torch.int32.itemsize


class TokenCounts:
    """The counts that `ops.sample` reads. That adds a decode's token, and `update` all others."""

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self.table = torch.empty(num_slots, _width(vocab_size), dtype=torch.int32, device=device)
        self.has_moved = False
        """Whether it has been widened for an adapter's own tokens. CUDA graphs then lack it."""

    def update(self, updates: Sequence[CountUpdate]) -> None:
        """Start the slots that are given a prompt, and add the answers' tokens."""
        self._widen(_width(max(each.vocab_size for each in updates)))
        cells = self.table.view(-1)
        if started := [each.slot for each in updates if each.prompt_token_ids]:
            self.table.index_fill_(0, to_device(started, torch.int64, cells.device), 0)
            prompts = {each.slot: each.prompt_token_ids for each in updates}
            cells.index_fill_(0, self._cells(prompts), IN_PROMPT)
        if outputs := {u.slot: u.output_token_ids for u in updates if u.output_token_ids}:
            added = self._cells(outputs)
            cells.index_add_(0, added, torch.full_like(added, IN_OUTPUT, dtype=cells.dtype))

    def _cells(self, token_ids_by_slot: dict[int, Sequence[int]]) -> Tensor:
        width = self.table.shape[1]
        cells = [
            np.asarray(ids, np.int64) + slot * width for slot, ids in token_ids_by_slot.items()
        ]
        return to_device(np.concatenate(cells), torch.int64, self.table.device)

    def _widen(self, width: int) -> None:
        if width > self.table.shape[1]:
            self.table = torch.nn.functional.pad(self.table, (0, width - self.table.shape[1]))
            self.has_moved = True


def _width(vocab_size: int) -> int:
    return -(-vocab_size // _ALIGNMENT) * _ALIGNMENT
