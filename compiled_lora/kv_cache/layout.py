"""Lays layers out so that one pool of pages serves full and sliding-window layers alike.

Storage is a few *banks*, each with a row for every slot, and a page is 64 rows of every bank. The
layers are divided into *groups*, each with one window and about enough tensors to fill the banks.
So any page can hold 64 tokens of any one group, and a page that a window has passed can go to a
full layer. A sequence has a page in each group for each 64 of its tokens.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .spec import LayerSpec

_MAX_GROUPS = 12
"""Each group costs a trace of its layers, and a column of every page table."""
_ALIGNMENT = 16
"""In elements, which may be bytes. Compiled kernels expect each tensor to start on 16 bytes."""


class Place(NamedTuple):
    """Where one tensor lies in each of its group's slots."""

    bank: int
    first_column: int


class LayerGroup(NamedTuple):
    """Layers that share a column of the page table."""

    sliding_window: int
    """Pages that lie wholly behind it are freed; 0 if none ever is."""
    places: Mapping[str, Mapping[str, Place]]
    """By the layer's name, and then the tensor's."""


class PageLayout(NamedTuple):
    """Where every per-token tensor of a model lies. A group without a window comes first."""

    bank_widths: Sequence[int]
    groups: Sequence[LayerGroup]

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(group.sliding_window for group in self.groups)


def lay_out(specs: Mapping[str, LayerSpec], *, frees_windows: bool = True) -> PageLayout:
    """The layout that wastes least. Unless it `frees_windows`, it has one group."""
    widths = {
        name: {own: math.prod(shape) for own, shape in spec.token_shapes().items()}
        for name, spec in specs.items()
        if spec.token_shapes()
    }
    windows = {name: specs[name].sliding_window if frees_windows else 0 for name in widths}
    if len(set(windows.values())) <= 1:
        return _one_group(widths, max(windows.values(), default=0))
    bank_width = _aligned(max(width for own in widths.values() for width in own.values()))
    tensor_counts = [len(own) for own in widths.values()]
    candidates = [
        _packed(widths, windows, [bank_width] * num_banks)
        for num_banks in range(max(tensor_counts), sum(tensor_counts) + 1)
    ]
    return min(candidates, key=_cost)


def _cost(layout: PageLayout) -> tuple[bool, int, int]:
    """What a token takes inside the windows, plus what it takes behind them."""
    num_groups = len(layout.groups)
    num_banks = (num_groups + layout.windows.count(0)) * len(layout.bank_widths)
    return num_groups > _MAX_GROUPS, num_banks, num_groups


def _one_group(widths: Mapping[str, Mapping[str, int]], window: int) -> PageLayout:
    """Each tensor has a bank of its own width."""
    bank_widths: list[int] = []
    places: dict[str, dict[str, Place]] = {}
    for name, own in widths.items():
        places[name] = {tensor: Place(bank, 0) for bank, tensor in enumerate(own, len(bank_widths))}
        bank_widths += own.values()
    return PageLayout(bank_widths, [LayerGroup(window, places)])


def _packed(
    widths: Mapping[str, Mapping[str, int]], windows: Mapping[str, int], bank_widths: Sequence[int]
) -> PageLayout:
    """Fill these banks with each window's layers in turn, and start a group when they are full."""
    groups: list[LayerGroup] = []
    places: dict[str, Mapping[str, Place]] = {}
    end = Place(0, 0)
    for name in sorted(widths, key=windows.__getitem__):
        own, end = _place_layer(widths[name], end, bank_widths[0])
        if not groups or groups[-1].sliding_window != windows[name] or end.bank >= len(bank_widths):
            places = {}
            groups.append(LayerGroup(windows[name], places))
            own, end = _place_layer(widths[name], Place(0, 0), bank_widths[0])
        places[name] = own
    return PageLayout(bank_widths, groups)


def _place_layer(
    widths: Mapping[str, int], start: Place, bank_width: int
) -> tuple[dict[str, Place], Place]:
    """The places of a layer's tensors from `start` on, and where the last of them ends."""
    places = {}
    end = start
    for tensor, width in widths.items():
        place = end if end.first_column + width <= bank_width else Place(end.bank + 1, 0)
        places[tensor] = place
        end = Place(place.bank, place.first_column + _aligned(width))
    return places, end


def _aligned(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT
