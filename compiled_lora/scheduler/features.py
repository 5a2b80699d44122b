"""Decides when an image is encoded, and which images' features stay on the device.

vLLM calls this the encoder cache.
"""

from collections import OrderedDict
from typing import NamedTuple

from ..adapters.adapter import Mix
from ..images.processed import ProcessedImage
from .limits import Limits
from .sequence import Sequence


class WantedImage(NamedTuple):
    """An image that the step being planned must encode, and the adapters to do so with."""

    image: ProcessedImage
    mix: Mix


class FeatureCache:
    """Counts rows of features: those that a step encodes, and those that are kept for later ones.

    An image beyond either limit still runs, alone. The least recently used features make way.
    """

    def __init__(self, limits: Limits) -> None:
        self.wanted: dict[bytes, WantedImage] = {}
        """By their keys."""
        self.num_encoded = 0
        self._limits = limits
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        """Of the features that are kept, by key. The next to go is first."""
        self._in_use: dict[bytes, int] = {}
        """Those that the step being planned reads."""

    def kept_keys(self) -> frozenset[bytes]:
        return frozenset(self._sizes)

    def clear(self) -> None:
        self._sizes.clear()

    def start_step(self) -> None:
        self.wanted.clear()
        self._in_use.clear()

    def num_runnable(self, sequence: Sequence, start: int, num_tokens: int) -> int:
        """How many of these tokens the step can take, which may be none. It changes nothing."""
        assert sequence.images is not None
        end = start + num_tokens
        in_use = dict(self._in_use)
        num_encoded = sum(each.image.num_features for each in self.wanted.values())
        for placed in sequence.images.between(start, end):
            key, size = sequence.feature_key(placed.image), placed.image.num_features
            if key in in_use:
                continue
            num_new = 0 if key in self._sizes else size
            is_over_budget = num_encoded + num_new > self._limits.max_encoded_rows
            is_over_room = sum(in_use.values()) + size > self._limits.num_feature_rows
            if (num_encoded and num_new and is_over_budget) or (in_use and is_over_room):
                end = placed.extent.start
                break
            in_use[key] = size
            num_encoded += num_new
        # Rows that see one another must run together.
        end = next((s.start for s in sequence.images.two_way_spans if s.start < end < s.stop), end)
        return max(end - start, 0)

    def use(self, sequence: Sequence, start: int, end: int) -> None:
        """Note that the step runs these tokens, which `num_runnable` has allowed."""
        assert sequence.images is not None
        for image, _ in sequence.images.between(start, end):
            key = sequence.feature_key(image)
            if key not in self._sizes:
                self.wanted[key] = WantedImage(image, sequence.mix)
                self.num_encoded += 1
            self._in_use[key] = self._sizes[key] = image.num_features
            self._sizes.move_to_end(key)

    def make_room(self) -> None:
        """Drop features that the step does not read, until those that it encodes fit."""
        excess = sum(self._sizes.values()) - self._limits.num_feature_rows
        while excess > 0 and len(self._sizes) > len(self._in_use):
            excess -= self._sizes.popitem(last=False)[1]
