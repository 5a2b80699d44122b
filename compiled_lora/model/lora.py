"""Applies adapters to the model's operations, in eager and traced runs alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import collectives  # noqa: F401 (registers the ops)
from ..ops.layout import TILE_RANK
from ..ops.lora import lora_expand, lora_shrink


class OwnWeights(NamedTuple):
    """For each row, what its adapter has in place of the model's."""

    is_embedded: Tensor
    embeddings: Tensor
    norm_tiles: Tensor
    """One more than the tile that holds its norms; 0 if it has none."""


class ApplyLoRA(TorchFunctionMode):
    """Changes each operation whose weight has `lora_tiles`, a table for each of its slices.

    Going by the weight, not by the module's type, also catches subclasses and bare parameters.
    This is the unfused form; the passes fuse it.
    """

    def __init__(
        self, pool: Tensor, spans: Tensor, scales: Tensor, own: OwnWeights | None = None
    ) -> None:
        super().__init__()
        self.pool, self.spans, self.scales = pool, spans, scales
        self.own: Any = own

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func is torch.addmm and hasattr(args[-1], "as_rows"):
            return self._linear(args[1], args[2].as_rows, args[0])
        if func is torch.ops.compiled_lora.expert_linear.default and hasattr(args[1], "lora_tiles"):
            lora = (self.pool, self.pool, self.spans, self.scales)
            return func(*args[:5], list(args[1].lora_tiles), *lora)
        if func is F.embedding and hasattr(args[1], "embeds_tokens"):
            flags, rows = self.own.is_embedded, self.own.embeddings
            # An adapter's own tokens may lie past the end of the model's table.
            shared = func(args[0] * (flags == 0), *args[1:], **kwargs)
            return torch.where(flags[:, None] != 0, rows, shared)
        if func is F.layer_norm:
            return self._layer_norm(*args, **kwargs)
        if func is F.rms_norm:
            return self._rms_norm(*args, **kwargs)
        if func is Tensor.unflatten:  # under a mode, Dynamo cannot trace the method
            func = torch.unflatten
        # Reading an attribute, such as the shape, is a function too.
        if getattr(func, "__name__", "") != "__get__":
            args = tuple([self._for_each_row(arg) for arg in args])
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        if not hasattr(weight, "lora_tiles"):
            return F.linear(input, weight, bias)
        x = input.reshape(-1, input.shape[-1])
        lora = (self.pool, weight.lora_tiles[0], self.spans, self.scales)
        y: Tensor = lora_expand(F.linear(x, weight, bias), lora_shrink(x, *lora), *lora)
        return y.view(*input.shape[:-1], weight.shape[0])

    def _layer_norm(
        self, input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        """torch's own norms take no weight for each row, so it is applied after them."""
        if not _is_replaceable(weight):
            return F.layer_norm(input, shape, weight, bias, eps)
        y: Tensor = F.layer_norm(input.float(), shape, eps=eps) * self._for_each_row(weight)
        return (y if bias is None else y + self._for_each_row(bias)).to(input.dtype)

    def _rms_norm(self, input: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        if not _is_replaceable(weight):
            return F.rms_norm(input, shape, weight, eps)
        y: Tensor = F.rms_norm(input, shape, eps=eps) * self._for_each_row(weight)
        return y.to(input.dtype)

    def _for_each_row(self, vector: Any) -> Any:
        """A norm's parameter, or the one that each row's adapter puts in its place.

        Plain operations, so that Inductor makes it part of the norm's kernel.
        """
        if not _is_replaceable(vector):
            return vector
        tiles = self.own.norm_tiles
        start = torch.where(tiles > 0, vector.lora_tiles[0][:, 2][tiles - 1], -1)
        # Every start is a multiple of the pool's width, which lets the kernel's loads be wide.
        windows = self.pool.view(-1).unfold(0, vector.shape[0], TILE_RANK)
        saved = windows[start.clamp(min=0) // TILE_RANK].to(vector.dtype)
        return torch.where(start[:, None] >= 0, saved, vector).view(vector.row_shape)


def _is_replaceable(value: object) -> bool:
    return (
        isinstance(value, Tensor) and hasattr(value, "row_shape") and hasattr(value, "lora_tiles")
    )


class SwapHead(TorchFunctionMode):
    """Runs the head's linear with another weight and bias, which every rank has whole."""

    def __init__(self, old: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._old, self._new = old, (weight, bias)

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and args[1] is self._old:
            return func(args[0], *self._new)
        if func is torch.ops.compiled_lora.all_gather.default:
            return args[0]
        return func(*args, **(kwargs or {}))
