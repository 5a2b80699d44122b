"""Turns a plan into the model's input tensors, with one copy to the device."""

import itertools
from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.layout import PAGE_SIZE, SPAN_TOKENS
from ..step import Limits, Plan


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
            "prefills": 4 * (samples + tokens // SPAN_TOKENS),
            "pages": self._most_pages,  # last, since only the part in use is copied
        }
        # Each starts on 16 bytes, as the compiled kernels expect.
        starts = itertools.accumulate((-(-n // 4) * 4 for n in lengths.values()), initial=0)
        return {name: slice(at, at + n) for (name, n), at in zip(lengths.items(), starts)}  # noqa: B905

    def only_decodes(self, plan: Plan) -> bool:
        return all(len(span.tokens) <= self._short for span in plan.spans)

    def stage(self, plan: Plan, shape: Shape, *, pad_decodes: bool = False) -> Staged:
        """Padding is zeros: token 0 with no adapter, which writes to page 0 and sees nothing."""
        columns, layout = _columns(plan, self._short), self._layout(shape)
        size = layout["pages"].start + len(columns["pages"])
        host = torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        cells = host.numpy()
        cells.fill(0)
        for name, values in columns.items():
            cells[layout[name].start : layout[name].start + values.size] = values.ravel()
        self._buffer[:size].copy_(host, non_blocking=True)

        views = {name: self._buffer[section] for name, section in layout.items()}
        decodes = shape.tokens if pad_decodes else len(columns["decodes"])
        views["decodes"] = views["decodes"].view(-1, 4)[:decodes]
        views["prefills"] = views["prefills"].view(-1, 4)[: len(columns["prefills"])]
        views["spans"] = views["spans"].view(-1, 2)
        views["scales"] = views["scales"].view(torch.float32)
        sample_rows = views.pop("sample_rows")[: len(plan.samples)]
        views |= {"sampled": self.sampled, "embeddings": self._embeddings[: shape.tokens]}
        return Staged(views, sample_rows)


def _columns(plan: Plan, short: int) -> dict[str, np.ndarray]:
    """Each row of a span of up to `short` tokens attends as a decode, so it needs no prefill."""
    token_ids, page_ids = array("i"), array("i")
    decodes: list[int] = []
    prefills: list[int] = []
    spans: list[int] = []
    for tokens, position, pages, tiles, adapted_from in plan.spans:
        row, count, first_page = len(token_ids), len(tokens), len(page_ids)
        spans += (row, count, position, first_page, *tiles, adapted_from)
        if count <= short:
            for done in range(count):
                decodes += (row + done, 1, position + done, first_page)
        else:
            for done in range(0, count, SPAN_TOKENS):
                prefills += (
                    row + done,
                    min(count - done, SPAN_TOKENS),
                    position + done,
                    first_page,
                )
        token_ids.extend(tokens)
        page_ids.extend(pages)
    table = np.array(spans).reshape(-1, 7)
    of_row = np.repeat(table, table[:, 1], axis=0)
    positions = np.arange(len(of_row)) - of_row[:, 0] + of_row[:, 2]
    page_of_row = np.asarray(page_ids)[of_row[:, 3] + positions // PAGE_SIZE]
    counts = [placement.adapter.tiles for placement in plan.adapters]
    scales = np.array(plan.scales, np.float32).repeat(counts)
    first, last = of_row[:, 4], of_row[:, 5]
    # A mix starts with its one adapter that replaces weights, if it has one.
    replaces = np.repeat([bool(p.adapter.replaced) for p in plan.adapters] + [False], [*counts, 1])
    return {
        "norm_tiles": (first + 1) * (replaces[first] & (first < last)),
        "token_ids": np.asarray(token_ids),
        "positions": positions,
        "slots": page_of_row * PAGE_SIZE + positions % PAGE_SIZE,
        "spans": of_row[:, 4:6] * (positions >= of_row[:, 6])[:, None],
        "scales": scales.view(np.int32),
        "sample_rows": np.array([sample.row for sample in plan.samples]),
        "decodes": np.array(decodes).reshape(-1, 4),
        "prefills": np.array(prefills).reshape(-1, 4),
        "pages": np.asarray(page_ids),
    }
