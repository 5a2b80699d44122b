"""The rank tiles on the device, and the table of those that the current step uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...model.tower_lora import ModuleLoRA, TowerDeltas
from ...ops.layout import MAX_STEP_TILES, TILE_RANK, TileColumn
from ..adapter import Placement, Upload
from ..peft.deltas import Classifier, VocabularyDeltas
from .packing import unpack


class _RunningUpload(NamedTuple):
    """A copy that the device may not have finished."""

    upload: Upload
    """Keeps the host's buffer alive."""
    done: torch.cuda.Event


class DevicePool:
    """One rank's storage for packed adapters. `PoolAllocator` decides what lies where."""

    def __init__(self, size: int, num_sites: int, dtype: torch.dtype, device: torch.device) -> None:
        self.storage = torch.empty(size // TILE_RANK, TILE_RANK, dtype=dtype, device=device)
        shape = (MAX_STEP_TILES, num_sites, len(TileColumn))
        self.tile_table = torch.full(shape, -1, device=device)
        """tile_table[:, i] is the `tile_table` argument of site i's ops."""
        self._selected: list[tuple[bytes, int]] = []
        self._upload_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._running: list[_RunningUpload] = []

    def select(self, placements: Sequence[Placement]) -> None:
        """Fill the table with these adapters' tiles, end to end. Most steps change nothing."""
        selected = [(adapter.content_hash, start) for adapter, start in placements]
        if not placements or selected == self._selected:
            return
        offsets = np.concatenate([adapter.layout.tile_table for adapter, _ in placements])
        bases = np.repeat([p.start for p in placements], [p.adapter.num_tiles for p in placements])
        rows = torch.empty(offsets.shape, dtype=torch.int64, pin_memory=self.tile_table.is_cuda)
        rows.numpy()[:] = np.where(offsets < 0, -1, offsets + bases[:, None, None])
        self.tile_table[: len(rows)].copy_(rows, non_blocking=True)
        self._selected = selected

    def forget_selection(self) -> None:
        """Have the next `select` fill the table, whatever that was last filled with."""
        self._selected = []

    def upload(self, uploads: Sequence[Upload]) -> None:
        """Copy beside the next step, but after those before it, which may read the same place."""
        for upload in uploads:
            target = self._values(upload.placement)
            if self._upload_stream is None:
                target.copy_(upload.values)
                continue
            self._upload_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._upload_stream):
                target.copy_(upload.values, non_blocking=True)
            self._running.append(_RunningUpload(upload, self._upload_stream.record_event()))

    def wait_for(self, placements: Sequence[Placement]) -> None:
        """Make the next step, but not the host, wait until these adapters have arrived."""
        self._running = [running for running in self._running if not running.done.query()]
        for upload, done in self._running:
            if upload.placement in placements:
                torch.cuda.current_stream().wait_event(done)

    def finish_uploads(self) -> None:
        """Make the host wait for every copy, so that their buffers can be freed."""
        while self._running:
            self._running.pop().done.synchronize()

    def vocabulary(self, placement: Placement) -> VocabularyDeltas:
        """Views of what a resident adapter does to the embedding and the head."""
        values = self._values(placement)
        packed = placement.adapter.layout.vocabulary
        return VocabularyDeltas(**{name: unpack(each, values) for name, each in packed.items()})

    def classifier(self, placement: Placement) -> Classifier:
        """Views of the classifier of a resident adapter that has one. Each rank has all of it."""
        values = self._values(placement)
        layout = placement.adapter.layout
        assert layout.classifier_weight is not None
        bias = unpack(layout.classifier_bias, values) if layout.classifier_bias else None
        return Classifier(unpack(layout.classifier_weight, values), bias)

    def tower(self, placement: Placement) -> TowerDeltas:
        """Views of what a resident adapter does to the tower. Each rank has all of it."""
        values = self._values(placement)
        layout = placement.adapter.layout
        lora = {
            name: ModuleLoRA._make(each and unpack(each, values) for each in own)
            for name, own in layout.tower_lora.items()
        }
        replaced = {name: unpack(each, values) for name, each in layout.tower_replaced.items()}
        return TowerDeltas(lora, replaced)

    def _values(self, placement: Placement) -> Tensor:
        return self.storage.view(-1)[placement.start : placement.region.stop]
