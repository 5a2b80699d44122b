"""The rank tiles on the device, and the table of those that the current step uses."""

from collections.abc import Sequence
from typing import Final

import numpy as np
import torch

from ..ops.layout import TILE_RANK
from ..step import Placement

STEP_TILES: Final = 2048
"""Most rank tiles in one step: 256 requests, each with its own adapter of rank 128."""


class TilePool:
    def __init__(self, size: int, linears: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tiles = torch.empty(size // TILE_RANK, TILE_RANK, dtype=dtype, device=device)
        self.table = torch.full((STEP_TILES, linears, 2), -1, device=device)
        """table[:, i] is the `tiles` argument of linear i's ops."""
        self._listed: list[tuple[bytes, int]] = []

    def upload(self, placement: Placement) -> None:
        adapter, start = placement
        target = self.tiles.view(-1)[start : start + adapter.size]
        target.copy_(adapter.packed.values, non_blocking=True)

    def select(self, placements: Sequence[Placement]) -> None:
        """List these adapters' tiles, end to end. Most steps use the same as the one before."""
        listed = [(adapter.key, start) for adapter, start in placements]
        if not placements or listed == self._listed:
            return
        starts = np.concatenate([adapter.packed.starts for adapter, _ in placements])
        bases = np.repeat([p.start for p in placements], [p.adapter.tiles for p in placements])
        rows = torch.empty(starts.shape, dtype=torch.int64, pin_memory=self.table.is_cuda)
        rows.numpy()[:] = np.where(starts < 0, -1, starts + bases[:, None, None])
        self.table[: len(rows)].copy_(rows, non_blocking=True)
        self._listed = listed
