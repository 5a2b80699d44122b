"""Turns a plan into the model's input tensors, with one copy to the device."""

import itertools
from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.layout import PAGE_SIZE, SEGMENT_TOKENS
from ..step import Limits, Plan

_REMEMBERED_SHAPES = 256


class Shape(NamedTuple):
    """The lengths that a step's inputs are padded to. They fix where each lies in the buffer."""

    tokens: int
    tiles: int


class Staged(NamedTuple):
    inputs: dict[str, Tensor]
    """The arguments of `Decoder.body`."""
    sample_rows: Tensor


class Staging:
    """One buffer on the device, so that a CUDA graph finds its inputs at the same addresses."""

    def __init__(self, limits: Limits, embedding: Tensor) -> None:
        device = embedding.device
        self._samples, self._short = limits.step_samples, limits.sequence_drafts + 1
        pages = limits.step_sequences * -(-limits.sequence_tokens // PAGE_SIZE)
        self._most_pages = pages + limits.step_samples  # made-up steps have a span for each sample
        largest = self._layout(Shape(limits.step_tokens, limits.step_tiles))
        self._buffer = torch.zeros(largest["pages"].stop, dtype=torch.int32, device=device)
        self.sampled = torch.zeros(limits.step_samples, dtype=torch.int64, device=device)
        """The previous step's tokens."""
        self._embeddings = embedding.new_empty(limits.step_tokens, embedding.shape[1])
        self._sections: dict[Shape, tuple[dict[str, slice], dict[str, Tensor]]] = {}

    def _layout(self, shape: Shape) -> dict[str, slice]:
        tokens, samples = shape.tokens, min(shape.tokens, self._samples)
        lengths = {
            "token_ids": tokens,
            "positions": tokens,
            "slots": tokens,
            "is_embedded": tokens,
            "norm_tiles": tokens,
            "spans": 2 * tokens,
            "scales": shape.tiles,
            "sample_rows": samples,
            "decodes": 4 * min(tokens, samples * self._short),
            "prefills": 4 * (samples + tokens // SEGMENT_TOKENS),
            "pages": self._most_pages,  # last, since only the part in use is copied
        }
        # Each starts on 16 bytes, as the compiled kernels expect.
        starts = itertools.accumulate((-(-n // 4) * 4 for n in lengths.values()), initial=0)
        return {name: slice(at, at + n) for (name, n), at in zip(lengths.items(), starts)}  # noqa: B905

    def only_decodes(self, plan: Plan) -> bool:
        return all(len(span.tokens) <= self._short for span in plan.spans)

    def stage(self, plan: Plan, shape: Shape, *, pad_decodes: bool = False) -> Staged:
        """Padding is zeros: token 0 with no adapter, which writes to page 0 and sees nothing."""
        columns, (layout, views) = _columns(plan, self._short), self._sections_of(shape)
        size = layout["pages"].start + len(columns["pages"])
        host = torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        cells = host.numpy()
        cells.fill(0)
        for name, values in columns.items():
            cells[layout[name].start : layout[name].start + len(values)] = values
        self._buffer[:size].copy_(host, non_blocking=True)

        decodes, prefills = (len(columns[name]) // 4 for name in ("decodes", "prefills"))
        inputs = views | {
            "decodes": views["decodes"][: shape.tokens if pad_decodes else decodes],
            "prefills": views["prefills"][:prefills],
        }
        return Staged(inputs, inputs.pop("sample_rows")[: len(plan.samples)])

    def _sections_of(self, shape: Shape) -> tuple[dict[str, slice], dict[str, Tensor]]:
        """Remembered, since the device stands idle meanwhile in a step that verifies drafts."""
        if shape not in self._sections:
            if len(self._sections) == _REMEMBERED_SHAPES:
                self._sections.clear()
            layout = self._layout(shape)
            views = {name: self._buffer[section] for name, section in layout.items()}
            views |= {name: views[name].view(-1, 4) for name in ("decodes", "prefills")}
            views["spans"] = views["spans"].view(-1, 2)
            views["scales"] = views["scales"].view(torch.float32)
            views |= {"sampled": self.sampled, "embeddings": self._embeddings[: shape.tokens]}
            self._sections[shape] = layout, views
        return self._sections[shape]


def _columns(plan: Plan, short: int) -> dict[str, Any]:
    """Each row of a span of up to `short` tokens attends as a decode, so it needs no prefill."""
    token_ids, page_ids, decodes, prefills, spans = (array("i") for _ in range(5))
    scales, replacing = array("f"), set()
    for (adapter, _), scale in zip(plan.adapters, plan.scales, strict=True):
        if adapter.replaced:
            replacing.add(len(scales))
        scales.fromlist([scale] * adapter.tiles)
    for tokens, position, pages, (first, last), adapted_from in plan.spans:
        row, count, first_page = len(token_ids), len(tokens), len(page_ids)
        # A mix starts with its one adapter that replaces weights, if it has one.
        norm_tile = first + 1 if first in replacing and first < last else 0
        spans.fromlist([count, position - row, first_page, first, last, adapted_from, norm_tile])
        if count <= short:
            for done in range(count):
                decodes.fromlist([row + done, 1, position + done, first_page])
        else:
            for done in range(0, count, SEGMENT_TOKENS):
                length = min(count - done, SEGMENT_TOKENS)
                prefills.fromlist([row + done, length, position + done, first_page])
        token_ids.extend(tokens)
        page_ids.extend(pages)
    table = np.asarray(spans).reshape(-1, 7)
    of_row = table.repeat(table[:, 0], axis=0)
    positions = np.arange(len(of_row), dtype=np.int32) + of_row[:, 1]
    page_of_row = np.asarray(page_ids)[of_row[:, 2] + positions // PAGE_SIZE]
    return {
        "norm_tiles": of_row[:, 6],
        "token_ids": token_ids,
        "positions": positions,
        "slots": page_of_row * PAGE_SIZE + positions % PAGE_SIZE,
        "spans": (of_row[:, 3:5] * (positions >= of_row[:, 5])[:, None]).ravel(),
        "scales": array("i", scales.tobytes()),
        "sample_rows": array("i", [sample.row for sample in plan.samples]),
        "decodes": decodes,
        "prefills": prefills,
        "pages": page_ids,
    }
