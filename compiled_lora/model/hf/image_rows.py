"""Puts images' features into a text model's rows, in eager and traced runs alike."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class ImageRows:
    """Hooks on a model's embedding and its first layers, idle outside a step.

    A feature replaces the embedding module's output, and so is not scaled as a token's may be.
    """

    def __init__(self, embedding: nn.Module, deep_layers: Sequence[nn.Module]) -> None:
        self.is_image: Tensor | None = None
        """For each row, while a step runs: transformers hands an embedding no keywords."""
        self.features: Tensor | None = None
        """[rows, deep layers + 1, hidden]. A row that is no image's may hold anything."""
        self._hooks = [
            module.register_forward_hook(functools.partial(self._merge, index))
            for index, module in enumerate((embedding, *deep_layers))
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _merge(self, index: int, _: nn.Module, __: object, output: Tensor) -> Tensor:
        if self.is_image is None or self.features is None:
            return output
        features = self.features[:, index]
        merged = output + features if index else features
        return torch.where(self.is_image[:, None] != 0, merged, output)


def position_ids(positions: Tensor, offsets: Tensor | None) -> Tensor:
    """The rows' positions as one sequence's: [1, rows] or, with offsets, [axes, 1, rows]."""
    if offsets is None:
        return positions.long()[None]
    return (positions + offsets.T).long()[:, None]
