"""Applies adapters to the model's operations, in eager and traced runs alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import collectives, experts  # noqa: F401 (registers the ops)
from ..ops.gemm import Linear
from ..ops.layout import TILE_RANK, TileColumn
from ..ops.lora import lora_expand, lora_shrink
from . import quantized_ops
from .binding import binding_of
from .formats.quantized import QuantizedWeight
from .inputs import HeadInputs, StepInputs

_GAIN_COLUMN = int(TileColumn.GAIN)


class ApplyLoRA(TorchFunctionMode):
    """Runs each operation on a bound weight through that binding, with each row's adapter.

    Going by the weight, not by the module's type, also catches subclasses and bare parameters.
    This is the unfused form; the passes fuse it.
    """

    def __init__(self, pool: Tensor, inputs: StepInputs | HeadInputs, linear: Linear) -> None:
        super().__init__()
        self._dense_linear = linear
        self._pool = pool
        self._inputs = inputs

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func is torch.addmm and _is_gemm_weight(args[-1]):
            bias, x, weight = args
            return self._linear(x, weight, bias)
        if func is torch.ops.compiled_lora.expert_linear.default:
            return self._expert_linear(*args)
        if func is F.embedding:
            return self._embedding(*args, **kwargs)
        if func is F.layer_norm:
            return self._layer_norm(*args, **kwargs)
        if func is F.rms_norm:
            return self._rms_norm(*args, **kwargs)
        if func is Tensor.unflatten:  # under a mode, Dynamo cannot trace the method
            func = torch.unflatten
        if not reads_no_values(func):
            args = tuple([self._per_row(arg) if _is_replaceable(arg) else arg for arg in args])
            if not is_cast(func):
                args = tuple([quantized_ops.values_of(arg) for arg in args])
        result = func(*args, **kwargs)
        return args[0] if is_cast(func) and _skips_cast(args[0], result) else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        binding = binding_of(weight)
        if binding is None or binding.weight is None:
            return self._dense_linear(input, weight, bias)
        x = input.reshape(-1, input.shape[-1]) if binding.tile_tables else input
        if isinstance(binding.weight, QuantizedWeight):
            y = quantized_ops.linear(x, binding.weight, bias)
        else:
            # Some routers run in float32 in a 16-bit model, whose adapters have 16 bits even so.
            y = self._dense_linear(x, binding.weight.dequantize().to(input.dtype), bias)
        if not binding.tile_tables:
            return y
        (tile_table,) = binding.tile_tables
        lora = (self._pool, tile_table, self._inputs.tile_spans, self._inputs.tile_scales)
        adapted: Tensor = lora_expand(y, lora_shrink(x.to(self._pool.dtype), *lora), *lora)
        return adapted.view(*input.shape[:-1], y.shape[-1])

    def _expert_linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        order: Tensor,
        offsets: Tensor,
        _: object,
    ) -> object:
        binding = binding_of(weight)
        assert binding is not None
        assert binding.weight is not None
        lora = (self._pool, self._pool, self._inputs.tile_spans, self._inputs.tile_scales)
        tables = list(binding.tile_tables)
        others = (bias, order, offsets, tables, *(lora if tables else ()))
        if isinstance(binding.weight, QuantizedWeight):
            operands = quantized_ops.operands(x, binding.weight)
            return torch.ops.compiled_lora.quantized_expert_linear.default(*operands, *others)
        weight = binding.weight.dequantize()
        return torch.ops.compiled_lora.expert_linear.default(x, weight, *others)

    def _embedding(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        binding = binding_of(weight)
        if binding is not None and binding.is_side_table:
            # Such as Gemma's for each layer, which has no rows for the last or for added tokens.
            return F.embedding(input * (input < weight.shape[0]), weight, *args, **kwargs)
        if binding is None or not binding.embeds_tokens:
            return F.embedding(input, weight, *args, **kwargs)
        assert isinstance(self._inputs, StepInputs)
        is_given = self._inputs.uses_inputs_embeds
        # An adapter's own tokens may lie past the end of the model's table.
        looked_up = F.embedding(input * (is_given == 0), weight, *args, **kwargs)
        return torch.where(is_given[:, None] != 0, self._inputs.inputs_embeds, looked_up)

    def _layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """A norm with each row's own weight, applied afterwards since torch's take only one."""
        weight = None if weight is None else self._per_row(weight)
        if weight is None or weight.dim() == len(normalized_shape):
            return F.layer_norm(input, normalized_shape, weight, bias, eps)
        y = F.layer_norm(input.float(), normalized_shape, eps=eps) * weight
        if bias is not None:
            y = y + self._per_row(bias)
        return y.to(input.dtype)

    def _rms_norm(
        self,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor:
        weight = None if weight is None else self._per_row(weight)
        if weight is None or weight.dim() == len(normalized_shape):
            return F.rms_norm(input, normalized_shape, weight, eps)
        y = F.rms_norm(input, normalized_shape, eps=eps) * weight
        return y.to(input.dtype)

    def _per_row(self, vector: Tensor) -> Tensor:
        """For each row: a norm's parameter, or the one that the row's adapter puts in its place.

        Plain operations, so that Inductor makes it part of the norm's kernel.
        """
        binding = binding_of(vector)
        if binding is None or not _is_replaceable(vector):
            return vector
        assert isinstance(self._inputs, StepInputs)
        (tile_table,) = binding.tile_tables
        tiles = self._inputs.norm_tiles
        start = torch.where(tiles > 0, tile_table[:, _GAIN_COLUMN][tiles - 1], -1)
        # Every start is a multiple of the pool's width, which lets the kernel's loads be wide.
        windows = self._pool.view(-1).unfold(0, vector.shape[0], TILE_RANK)
        saved = windows[start.clamp(min=0) // TILE_RANK].to(vector.dtype)
        chosen = torch.where(start[:, None] >= 0, saved, vector)
        if binding.rows_per_token > 1:
            chosen = chosen.repeat_interleave(binding.rows_per_token, dim=0)
        return chosen.view(binding.broadcast_shape)


def reads_no_values(func: object) -> bool:
    """Whether a function that a mode sees only asks about a tensor, such as for its shape."""
    return getattr(func, "__name__", "") in ("__get__", "__len__", "size", "dim")


def is_cast(func: object) -> bool:
    """Whether a function that a mode sees may change its first argument's dtype."""
    return func is Tensor.float or func is Tensor.to or func is Tensor.type


def _skips_cast(value: Tensor, result: object) -> bool:
    """Whether a parameter stands in for its cast, which would have lost its binding.

    Even a cast that does nothing loses it under Dynamo. A linear upcasts its weight by itself.
    """
    if binding_of(value) is None or not isinstance(result, Tensor):
        return False
    return result.dtype == value.dtype or (result.dtype == torch.float32 and _is_gemm_weight(value))


def _is_gemm_weight(value: object) -> bool:
    binding = binding_of(value)
    return binding is not None and binding.weight is not None


def _is_replaceable(value: object) -> bool:
    binding = binding_of(value)
    return binding is not None and len(binding.broadcast_shape) > 0


class SwapHead(TorchFunctionMode):
    """Runs the head's linear with another weight and bias, which every rank has whole."""

    def __init__(
        self, head_weight: Tensor, weight: Tensor, bias: Tensor | None, linear: Linear
    ) -> None:
        super().__init__()
        self._linear = linear
        self._head_weight = head_weight
        self._weight = weight
        self._bias = bias

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func is F.linear and args[1] is self._head_weight:
            return self._linear(args[0], self._weight, self._bias)
        if func is torch.ops.compiled_lora.all_gather.default:
            return args[0]
        return func(*args, **(kwargs or {}))
