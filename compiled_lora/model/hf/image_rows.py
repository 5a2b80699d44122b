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
        self._is_image: Tensor | None = None
        self._features: Tensor | None = None
        self._hooks = [
            module.register_forward_hook(functools.partial(self._merge, index))
            for index, module in enumerate((embedding, *deep_layers))
        ]

    def hold(self, is_image: Tensor | None, features: Tensor | None) -> None:
        """Keep a step's inputs, or None after it, since transformers hands no keywords here.

        `features` is [rows, deep layers + 1, hidden]. A row that is no image's may hold anything.
        """
        self._is_image = is_image
        self._features = features

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _merge(self, index: int, _: nn.Module, __: object, output: Tensor) -> Tensor:
        if self._is_image is None or self._features is None:
            return output
        features = self._features[:, index]
        merged = output + features if index else features
        return torch.where(self._is_image[:, None] != 0, merged, output)


def position_ids(positions: Tensor, offsets: Tensor | None) -> Tensor:
    """The rows' positions as one sequence's: [1, rows] or, with offsets, [axes, 1, rows]."""
    if offsets is None:
        return positions.long()[None]
    return (positions + offsets.T).long()[:, None]
