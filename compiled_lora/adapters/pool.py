"""The rank tiles on the device, and the table of those that the current step uses."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.layout import TILE_RANK
from ..step import Adapter, Placement, Upload
from .packing import TABLE_COLUMNS

STEP_TILES: Final = 2048
"""Most rank tiles in one step: 256 requests, each with its own adapter of rank 128."""


class _Copy(NamedTuple):
    done: torch.cuda.Event
    upload: Upload
    """Keeps the host's buffer alive."""


class TilePool:
    def __init__(self, size: int, sites: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tiles = torch.empty(size // TILE_RANK, TILE_RANK, dtype=dtype, device=device)
        self.table = torch.full((STEP_TILES, sites, TABLE_COLUMNS), -1, device=device)
        """table[:, i] is the `tiles` argument of site i's ops."""
        self._listed: list[tuple[bytes, int]] = []
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copies: list[_Copy] = []

    def upload(self, uploads: Sequence[Upload]) -> None:
        """Copy beside the next step, but after those before it, which may read the same place."""
        for upload in uploads:
            target = self._values(upload.adapter, upload.start)
            if self._stream is None:
                target.copy_(upload.values)
                continue
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                target.copy_(upload.values, non_blocking=True)
            self._copies.append(_Copy(self._stream.record_event(), upload))

    def wait_for(self, placements: Sequence[Placement]) -> None:
        """Make the next step, but not the host, wait until these adapters have arrived."""
        self._copies = [copy for copy in self._copies if not copy.done.query()]
        for done, upload in self._copies:
            if (upload.adapter, upload.start) in placements:
                torch.cuda.current_stream().wait_event(done)

    def finish_uploads(self) -> None:
        while self._copies:
            self._copies.pop().done.synchronize()

    def select(self, placements: Sequence[Placement]) -> None:
        """List these adapters' tiles, end to end. Most steps use the same as the one before."""
        listed = [(adapter.key, start) for adapter, start in placements]
        if not placements or listed == self._listed:
            return
        starts = np.concatenate([adapter.layout.starts for adapter, _ in placements])
        bases = np.repeat([p.start for p in placements], [p.adapter.tiles for p in placements])
        rows = torch.empty(starts.shape, dtype=torch.int64, pin_memory=self.table.is_cuda)
        rows.numpy()[:] = np.where(starts < 0, -1, starts + bases[:, None, None])
        self.table[: len(rows)].copy_(rows, non_blocking=True)
        self._listed = listed

    def blocks(self, placement: Placement) -> dict[str, Tensor]:
        values = self._values(*placement)
        return {name: block.view(values) for name, block in placement.adapter.layout.blocks.items()}

    def _values(self, adapter: Adapter, start: int) -> Tensor:
        return self.tiles.view(-1)[start : start + adapter.size]
