"""An image as the model's processor has made it, and the places that images take in a prompt."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import RequestError
from ..utils.plural import counted

if TYPE_CHECKING:
    from torch import Tensor

NUM_POSITION_AXES: Final = 3
"""Time, height and width, in the models whose RoPE tells them apart."""

Indices: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """One image, as a prompt of its own."""

    content_hash: bytes
    text: str
    """What takes its placeholder's place: its image tokens, and any marks around and between."""
    token_ids: list[int]
    """That text's."""
    feature_positions: Indices
    """Where those have the image token. Each such row takes a row of the image's features."""
    position_offsets: Indices | None
    """With three-axis RoPE: what each axis adds to each token's position, and to all later ones."""
    inputs: Mapping[str, "Tensor"]
    """For the whole model's forward."""

    @property
    def num_features(self) -> int:
        return len(self.feature_positions)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())


class PromptImage(NamedTuple):
    """An image in a prompt."""

    image: ProcessedImage
    positions: Indices
    """Of its features, rising."""

    @property
    def extent(self) -> range:
        return range(self.positions[0], self.positions[-1] + 1)

    def features_between(self, start: int, end: int) -> slice:
        """Those whose positions are from `start` up to `end`."""
        return slice(*self.positions.searchsorted((start, end)).tolist())


class PromptImages:
    """A prompt's images, and what they make of its positions and its attention."""

    def __init__(
        self,
        images: Sequence[ProcessedImage],
        token_ids: Sequence[int],
        image_token_id: int,
        *,
        is_two_way: bool = False,
    ) -> None:
        """Raises RequestError unless `token_ids` have each image's tokens, and no others."""
        positions = np.flatnonzero(np.asarray(token_ids) == image_token_id)
        counts = [image.num_features for image in images]
        if len(positions) != sum(counts):
            raise RequestError(
                f"the prompt has {counted(len(positions), 'image token')}, and its images take "
                f"{sum(counts):,}: its text may not hold that token, and truncation may not cut "
                "an image",
                "prompt",
            )
        self.images = list(map(PromptImage, images, np.split(positions, np.cumsum(counts)[:-1])))
        if any(np.ptp(own - image.feature_positions) for image, own in self.images):
            raise RequestError("the prompt has other tokens among those of an image", "prompt")
        self.two_way_spans = [*itertools.chain(*map(_runs, self.images))] if is_two_way else []
        """The ranges of positions whose rows see one another, in some layers."""
        self._offsets = _position_offsets(self.images, len(token_ids))

    def between(self, start: int, end: int) -> Iterator[PromptImage]:
        """The images that reach into these positions."""
        return (e for e in self.images if start <= e.positions[-1] and e.positions[0] < end)

    def position_offsets(self, start: int, end: int) -> Indices | None:
        """[positions, axes]: what RoPE adds to each, in the prompt or after it, if anything."""
        if self._offsets is None:
            return None
        return self._offsets.take(np.arange(start, end), axis=0, mode="clip")


def _runs(placed: PromptImage) -> list[range]:
    """Each range of consecutive positions that its features have."""
    gaps = np.flatnonzero(np.diff(placed.positions) > 1) + 1
    return [range(run[0], run[-1] + 1) for run in np.split(placed.positions, gaps)]


def _position_offsets(images: Sequence[PromptImage], num_tokens: int) -> Indices | None:
    """A row for each token, and a last one for all that follow."""
    offsets = np.zeros((num_tokens + 1, NUM_POSITION_AXES), dtype=np.int64)
    for placed in images:
        if (own := placed.image.position_offsets) is None:
            return None
        first, *_ = placed.image.feature_positions
        extent = placed.extent
        offsets[extent.start : extent.stop] += own[first : first + len(extent)]
        offsets[extent.stop :] += own[-1]
    return offsets
