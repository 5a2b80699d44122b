"""Turns a step's plan into the model's inputs, with one copy to the device."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..images.processed import NUM_POSITION_AXES
from ..model.inputs import STEP_FIELDS, Axis, Field, GroupColumns, StepInputs
from ..model.spec import ImageSpec
from ..ops.layout import PAGE_SIZE, SEGMENT_TOKENS, Run, Segment
from ..scheduler.limits import Limits
from ..scheduler.plan import Chunk, PlacedAdapter, StepPlan

_MAX_LAYOUTS = 256
_ALIGNMENT = 4
"""In cells of the buffer. Compiled kernels expect each input to start on 16 bytes."""


class StepShape(NamedTuple):
    """The lengths that a step's inputs are padded to. They fix where each lies in the buffer."""

    num_tokens: int
    num_tiles: int

    @classmethod
    def of(cls, plan: StepPlan) -> "StepShape":
        """A plan's own, with no padding."""
        num_tokens = sum([len(chunk.token_ids) for chunk in plan.chunks])
        return cls(num_tokens, sum([each.placement.adapter.num_tiles for each in plan.adapters]))


class _BufferLayout(NamedTuple):
    """Where the inputs of one shape of step lie."""

    starts: dict[str, int]
    """In the buffer, for those that come from the host."""
    views: StepInputs


class InputBuffers:
    """Holds the inputs at fixed addresses on the device, where CUDA graphs expect them."""

    def __init__(
        self,
        limits: Limits,
        embedding_weight: Tensor,
        *,
        has_state: bool = False,
        images: ImageSpec | None = None,
    ) -> None:
        self._limits = limits
        self._has_state = has_state
        self._has_images = images is not None
        self._num_groups = len(limits.windows)
        self._max_decode_rows = limits.num_speculative_tokens + 1
        """Each row of a chunk that is no longer attends as a decode, so drafts need no prefill."""
        largest = StepShape(limits.max_num_batched_tokens, limits.pool.max_step_tiles)
        device = embedding_weight.device
        num_cells = max(section.stop for section in self._sections(largest).values())
        self._buffer = torch.zeros(num_cells, dtype=torch.int32, device=device)
        self.previous_token_ids = torch.zeros(
            limits.max_num_samples, dtype=torch.int64, device=device
        )
        width = embedding_weight.shape[1]
        feature_shape = (images.num_deep_layers + 1 if images else 0, width)
        self._device_filled = {
            "previous_token_ids": self.previous_token_ids,
            "inputs_embeds": embedding_weight.new_empty(largest.num_tokens, width),
            "image_features": embedding_weight.new_empty(largest.num_tokens, *feature_shape),
        }
        self._layouts: dict[StepShape, _BufferLayout] = {}

    def is_decode_only(self, plan: StepPlan) -> bool:
        """Whether every chunk attends as decodes, with no image and no two samples of one row."""
        lengths = (len(chunk.token_ids) for chunk in plan.chunks)
        return not (plan.forks or plan.images) and max(lengths, default=0) <= self._max_decode_rows

    def write(
        self,
        plan: StepPlan,
        shape: StepShape,
        *,
        pad_decodes: bool = False,
        sample_settings: NDArray[np.float64] | None = None,
    ) -> StepInputs:
        """Start to copy a plan's inputs to the device, padded with zeros to this shape."""
        values = _host_values(plan, self._max_decode_rows, self._num_groups)
        if self._has_state:
            values |= _state_values(plan.chunks, self._max_decode_rows)
        if self._has_images:
            values |= _image_values(plan.chunks, self._num_groups)
        if sample_settings is not None:
            values["sample_settings"] = sample_settings.view(np.int32)
        layout = self._layouts.get(shape) or self._add_layout(shape)
        num_cells = layout.starts["pages"] + values["pages"].size
        host = torch.empty(num_cells, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        cells = host.numpy()
        cells.fill(0)
        for name, rows in values.items():
            start = layout.starts[name]
            cells[start : start + rows.size] = rows.ravel()
        self._buffer[:num_cells].copy_(host, non_blocking=True)

        views = layout.views
        if self._has_state:
            views = views._replace(
                decode_runs=views.decode_runs[
                    : None if pad_decodes else len(values["decode_runs"])
                ],
                prefill_runs=views.prefill_runs[: len(values["prefill_runs"])],
                blocks=views.blocks[: len(values["blocks"])],
            )
        return views._replace(
            sample_rows=views.sample_rows[: len(plan.samples)],
            decodes=views.decodes[: shape.num_tokens if pad_decodes else len(values["decodes"])],
            prefills=views.prefills[: len(values["prefills"])],
            two_way=views.two_way[: len(values.get("two_way", ()))],
        )

    def padded_sample_rows(self, shape: StepShape) -> Tensor:
        """The `sample_rows` that were last written in this shape, with all of their padding."""
        return self._layouts[shape].views.sample_rows

    def _max_rows(self, shape: StepShape) -> dict[Axis, int]:
        limits = self._limits
        num_samples = min(shape.num_tokens, limits.max_num_samples)
        pages_per_sequence = -(-limits.max_model_len // PAGE_SIZE)
        num_runs = num_samples if self._has_state else 0
        return {
            Axis.TOKENS: shape.num_tokens,
            Axis.TILES: shape.num_tiles,
            Axis.SAMPLES: limits.max_num_samples,  # forks have no rows of their own
            Axis.GRAPH_SAMPLES: num_samples,
            Axis.PREVIOUS_SAMPLES: limits.max_num_samples,
            Axis.DECODES: min(shape.num_tokens, num_samples * self._max_decode_rows),
            Axis.PREFILLS: num_samples + shape.num_tokens // SEGMENT_TOKENS,
            Axis.TWO_WAY: shape.num_tokens if self._has_images else 0,
            # A dummy step has a chunk for each sample.
            Axis.PAGES: limits.max_num_seqs * pages_per_sequence + limits.max_num_samples,
            Axis.DECODE_RUNS: num_runs,
            Axis.PREFILL_RUNS: num_runs,
            Axis.BLOCKS: num_runs and 2 * num_runs + shape.num_tokens // PAGE_SIZE,
        }

    def _shape_of(self, field: Field, max_rows: dict[Axis, int]) -> tuple[int, ...]:
        columns = field.num_columns
        if isinstance(columns, GroupColumns):
            columns = columns.count(self._num_groups)
        return (max_rows[field.axis],) if columns is None else (max_rows[field.axis], columns)

    def _sections(self, shape: StepShape) -> dict[str, slice]:
        """Each host field's cells. The pages go last, since only the part in use is copied."""
        max_rows = self._max_rows(shape)
        sections = {}
        start = 0
        for name, field in sorted(STEP_FIELDS.items(), key=lambda item: item[0] == "pages"):
            if field.is_from_host:
                cells_each = field.dtype.itemsize // torch.int32.itemsize
                size = math.prod(self._shape_of(field, max_rows)) * cells_each
                sections[name] = slice(start, start + size)
                start += -(-size // _ALIGNMENT) * _ALIGNMENT
        return sections

    def _add_layout(self, shape: StepShape) -> _BufferLayout:
        """Lay a shape out, once: in a step that verifies drafts, the device waits for this."""
        max_rows = self._max_rows(shape)
        sections = self._sections(shape)
        views = {}
        for name, field in STEP_FIELDS.items():
            if not field.is_from_host:
                views[name] = self._device_filled[name][: max_rows[field.axis]]
                continue
            flat = self._buffer[sections[name]].view(field.dtype)
            views[name] = flat.view(self._shape_of(field, max_rows))
        if len(self._layouts) == _MAX_LAYOUTS:
            self._layouts.clear()
        starts = {name: section.start for name, section in sections.items()}
        self._layouts[shape] = _BufferLayout(starts, StepInputs(**views))
        return self._layouts[shape]


def _host_values(
    plan: StepPlan, max_decode_rows: int, num_groups: int
) -> dict[str, NDArray[np.int32]]:
    """The bits of each field of `StepInputs` that is not all zeros, without padding."""
    chunks = plan.chunks
    token_ids = array("i")
    pages = array("i")
    first_rows = []
    first_pages = []
    prefills: list[Segment] = []
    for chunk in chunks:
        first_rows.append(len(token_ids))
        first_pages.append(len(pages) // num_groups)
        if len(chunk.token_ids) > max_decode_rows:
            whole = Segment(
                len(token_ids), len(chunk.token_ids), chunk.first_position, first_pages[-1]
            )
            prefills += _cut_for_prefill(whole)
        token_ids.extend(chunk.token_ids)
        pages.extend(chunk.pages)

    lengths = _int32([len(chunk.token_ids) for chunk in chunks])

    def for_each_row(of_each_chunk: Sequence[int]) -> NDArray[np.int32]:
        return _int32(of_each_chunk).repeat(lengths)

    rows = np.arange(len(token_ids), dtype=np.int32)
    positions = rows - for_each_row(first_rows) + for_each_row([c.first_position for c in chunks])
    first_page = for_each_row(first_pages)
    page_table = _int32(pages).reshape(-1, num_groups)
    page_indices, offsets = np.divmod(positions, PAGE_SIZE)
    slots = page_table[first_page + page_indices] * PAGE_SIZE + offsets[:, None]
    of_one_row = {
        "first_row": rows,
        "num_rows": np.ones_like(rows),
        "first_position": positions,
        "first_page": first_page,
    }
    as_decodes = _columns(of_one_row[name] for name in Segment._fields)
    values = {
        "token_ids": _int32(token_ids),
        "positions": positions,
        "sample_rows": _int32([sample.row for sample in plan.samples]),
        "slot_mapping": slots[:, 0],
        "other_slot_mappings": slots[:, 1:],
        "decodes": as_decodes[(lengths <= max_decode_rows).repeat(lengths)]
        if prefills
        else as_decodes,
        "prefills": _int32(prefills),
        "pages": page_table,
    }
    if any(is_long := [chunk.uses_long_rope for chunk in chunks]):
        values["uses_long_rope"] = for_each_row(is_long)
    if plan.adapters:
        scales, own_norms = _tile_scales(plan.adapters)
        is_adapted = positions >= for_each_row([chunk.adapted_from for chunk in chunks])
        first_tile = for_each_row([chunk.tile_span.start for chunk in chunks]) * is_adapted
        end_tile = for_each_row([chunk.tile_span.stop for chunk in chunks]) * is_adapted
        values["tile_spans"] = _columns((first_tile, end_tile))
        values["tile_scales"] = np.asarray(scales).view(np.int32)
        if own_norms:
            # A mix starts with its one adapter that replaces weights, if it has one.
            has_own = np.isin(first_tile, own_norms) & (first_tile < end_tile)
            values["norm_tiles"] = (first_tile + 1) * has_own
    return values


def _state_values(chunks: Sequence[Chunk], max_decode_rows: int) -> dict[str, NDArray[np.int32]]:
    """The fields of `StepInputs` for recurrent layers."""
    saves: list[int] = []
    decodes: list[Run] = []
    prefills: list[Run] = []
    blocks: list[int] = []
    for chunk in chunks:
        start = chunk.first_position
        run = Run(len(saves), len(chunk.token_ids), start, chunk.states.source_slot)
        saves += [0] * run.num_rows
        for position, slot in chunk.states.saves.items():
            saves[run.first_row + position - start - 1] = slot
        if run.num_rows <= max_decode_rows:
            decodes.append(run)
        else:
            prefills.append(run._replace(first_block=len(blocks)))
            blocks += [len(prefills) - 1] * -(-(start % PAGE_SIZE + run.num_rows) // PAGE_SIZE)
    return {
        "state_saves": _int32(saves),
        "decode_runs": _int32(decodes),
        "prefill_runs": _int32(prefills),
        "blocks": _int32(blocks),
    }


def _image_values(chunks: Sequence[Chunk], num_groups: int) -> dict[str, NDArray[np.int32]]:
    """The fields of `StepInputs` that images have a say in, but for those of `runner.images`."""
    if all(chunk.position_offsets is None and not chunk.two_way_spans for chunk in chunks):
        return {}
    offsets = np.zeros((sum(len(c.token_ids) for c in chunks), NUM_POSITION_AXES), dtype=np.int32)
    two_way = []
    first_row = first_page = 0
    for chunk in chunks:
        if chunk.position_offsets is not None:
            offsets[first_row : first_row + len(chunk.token_ids)] = chunk.position_offsets
        for span in chunk.two_way_spans:
            row = first_row + span.start - chunk.first_position
            two_way.append(Segment(row, len(span), span.start, first_page))
        first_row += len(chunk.token_ids)
        first_page += len(chunk.pages) // num_groups
    return {"position_offsets": offsets, "two_way": _int32(two_way)}


def _tile_scales(adapters: Sequence[PlacedAdapter]) -> tuple["array[float]", list[int]]:
    """Each tile's scale, and the first tile of each adapter that may have norms of its own."""
    scales = array("f")
    own_norms = []
    for placement, scale in adapters:
        if placement.adapter.replaced:
            own_norms.append(len(scales))
        scales.fromlist([scale] * placement.adapter.num_tiles)
    return scales, own_norms


def _cut_for_prefill(whole: Segment) -> list[Segment]:
    return [
        Segment(
            first_row=whole.first_row + offset,
            num_rows=min(whole.num_rows - offset, SEGMENT_TOKENS),
            first_position=whole.first_position + offset,
            first_page=whole.first_page,
        )
        for offset in range(0, whole.num_rows, SEGMENT_TOKENS)
    ]


def _int32(values: Sequence[int] | Sequence[tuple[int, ...]]) -> NDArray[np.int32]:
    return np.asarray(values, dtype=np.int32)


def _columns(columns: Iterable[NDArray[np.int32]]) -> NDArray[np.int32]:
    """A matrix with these columns."""
    return np.array(tuple(columns), dtype=np.int32).T
