"""The one form in which quantised weights are kept, whatever their files' format."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ...errors import ConfigError
from ...ops import packed
from ...ops.packed import FP8, MIN_GROUP_SIZE, STRIPE, Packed, PackedArguments
from ..shard import Shard, ShardRule
from .base import WeightFormat


@dataclass(frozen=True, eq=False)
class QuantizedWeight(WeightFormat):
    """FP8 or 4-bit codes with their scales, laid out for the ops of `ops.quantized`."""

    packed: Packed[Tensor]
    in_features: int
    quantizes_inputs: bool = False
    """Whether its inputs are rounded to FP8 too, where a GPU can multiply that."""
    input_order: Tensor | None = None
    """For groups that are not consecutive inputs: the input that each packed column takes."""
    is_transposed: bool = False
    """Whether the model has the parameter as [..., inputs, outputs]."""

    @classmethod
    def from_fp8(
        cls,
        values: Tensor,
        row_scales: Tensor | None = None,
        group_scales: Tensor | None = None,
        group_size: int = STRIPE,
        quantizes_inputs: bool = False,
    ) -> Self:
        """From e4m3 values [..., N, K], with scales [..., N], [..., N, groups], or both."""
        in_features = values.shape[-1]
        weight = Packed(values.contiguous(), _as_row_scales(row_scales))
        if group_scales is not None:
            weight = _with_groups(weight, group_scales, None, group_size, in_features)
        return cls(weight, in_features, quantizes_inputs)

    @classmethod
    def from_4bit(
        cls,
        codes: Tensor,
        group_scales: Tensor,
        group_size: int,
        zeros: Tensor | None = None,
        table: Sequence[float] | None = None,
        row_scales: Tensor | None = None,
        group_index: Tensor | None = None,
    ) -> Self:
        """From uint8 codes [..., N, K], with scales and zeros [..., N, groups].

        `ops.packed.Packed` gives the values. `group_index`, [K], names each input's group.
        """
        in_features = codes.shape[-1]
        order = None if group_index is None else _input_order(group_index, group_size)
        if order is not None:
            order = order.to(codes.device)
            codes = codes.index_select(-1, order)
        words = packed.pack_codes(codes)
        weight = Packed(words, _as_row_scales(row_scales), table=tuple(map(float, table or ())))
        weight = _with_groups(weight, group_scales, zeros, group_size, in_features)
        return cls(weight, in_features, input_order=order)

    @classmethod
    def concatenate(cls, weights: Sequence[Self]) -> Self:
        """One weight with the outputs of all these."""
        return cls._join(weights, partial(torch.cat, dim=-2), partial(torch.cat, dim=-1))

    @classmethod
    def stack(cls, weights: Sequence[Self]) -> Self:
        """One weight with these as its experts."""
        return cls._join(weights, torch.stack, torch.stack)

    @classmethod
    def _join(
        cls,
        weights: Sequence[Self],
        join_codes: Callable[[list[Tensor]], Tensor],
        join_factors: Callable[[list[Tensor]], Tensor],
    ) -> Self:
        if any(weight.input_order is not None for weight in weights):
            raise ConfigError(
                "activation order is not supported for experts, or for the parts of a fused linear"
            )
        if len({(weight.in_features, weight.form) for weight in weights}) > 1:
            raise ConfigError("the parts of one weight are quantised in different ways")
        parts = PackedArguments.of([weight.packed for weight in weights])
        row_scales, group_scales, zeros = (
            join_factors(list(factors)) if factors else None
            for factors in (parts.row_scales, parts.group_scales, parts.zeros)
        )
        codes = join_codes(list(parts.codes))
        joined = Packed(codes, row_scales, group_scales, zeros, parts.group_size, (*parts.table,))
        return dataclasses.replace(weights[0], packed=joined)

    @property
    def shape(self) -> torch.Size:
        *experts, out_features, _ = self.packed.codes.shape
        features = (out_features, self.in_features)
        return torch.Size((*experts, *(features[::-1] if self.is_transposed else features)))

    @property
    def signature(self) -> Hashable:
        """All of it that shapes compiled code."""
        return tuple(self.shape), self.form

    @property
    def form(self) -> Hashable:
        """All of its signature but its shape."""
        dtypes = tuple((name, tensor.dtype) for name, tensor in self.tensors().items())
        flags = (self.quantizes_inputs, self.is_transposed)
        return dtypes, self.packed.group_size, self.packed.table, flags

    def tensors(self) -> dict[str, Tensor]:
        fields = {**self.packed._asdict(), "input_order": self.input_order}
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}

    def dequantize(self, expert: int | None = None) -> Tensor:
        weight = self.packed if expert is None else packed.select_expert(self.packed, expert)
        return self.as_parameter(packed.dequantize(weight, self.in_features))

    def as_parameter(self, values: Tensor) -> Tensor:
        """From the packed weight's values to the model's order of inputs and of axes."""
        if self.input_order is not None:
            values = values.index_select(-1, self.input_order.argsort())
        return values.mT if self.is_transposed else values

    def transposed(self) -> Self:
        """The same weight, for a parameter that has its last two axes the other way round."""
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def shard(self, rule: ShardRule, rank: int) -> Self:
        assert isinstance(rule, Shard)
        rule = rule.transposed() if self.is_transposed else rule
        if rule.divides_inputs:
            return self._shard_inputs(rule, rank)
        own = _map_tensors(
            self.packed,
            lambda codes: _own_copy(rule.cut(codes, rank)),
            lambda factors: _own_copy(rule._replace(dim=-1).cut(factors, rank)),
        )
        return dataclasses.replace(self, packed=own)

    def _shard_inputs(self, rule: Shard, rank: int) -> Self:
        """A shard that ends inside a group has smaller groups, which repeat their scales."""
        if self.input_order is not None:
            raise ConfigError(
                "ranks cannot divide the inputs of a weight that was quantised in activation order",
                "tensor_parallel_size",
            )
        weight = self.packed
        if weight.codes.dtype == FP8:
            own = weight._replace(codes=_own_copy(rule.cut(weight.codes, rank)))
        else:
            codes = packed.unpack_codes(weight.codes)[..., : self.in_features].to(torch.uint8)
            own = weight._replace(codes=packed.pack_codes(rule.cut(codes, rank)))
        if weight.group_scales is not None:
            group_size = math.gcd(weight.group_size, rule.size)
            if group_size < MIN_GROUP_SIZE:
                raise ConfigError(
                    f"a rank's {rule.size} inputs of a quantised weight must be a multiple of "
                    f"{MIN_GROUP_SIZE}",
                    "tensor_parallel_size",
                )
            inputs = rule.entries(rank)
            groups = torch.arange(inputs.start, inputs.stop, group_size) // weight.group_size
            own = own._replace(
                group_scales=weight.group_scales[..., groups, :],
                zeros=None if weight.zeros is None else weight.zeros[..., groups, :],
                group_size=group_size,
            )
        return dataclasses.replace(self, packed=own, in_features=rule.size)


def _as_row_scales(scales: Tensor | None) -> Tensor | None:
    return None if scales is None else scales.float().contiguous()


def _own_copy(view: Tensor) -> Tensor:
    """Even a contiguous view is copied, or it would keep the whole tensor's memory."""
    return view.clone(memory_format=torch.contiguous_format)


def _with_groups(
    weight: Packed[Tensor], scales: Tensor, zeros: Tensor | None, group_size: int, in_features: int
) -> Packed[Tensor]:
    """Add scales and zeros, [..., N, groups]. Groups larger than the kernels' repeat theirs."""
    own_size = STRIPE if group_size >= in_features else math.gcd(group_size, STRIPE)
    if own_size < MIN_GROUP_SIZE:
        raise ConfigError(
            f"groups of {group_size} inputs are not supported: the size must be a multiple of "
            f"{MIN_GROUP_SIZE}"
        )
    groups = torch.arange(0, in_features, own_size, device=scales.device) // group_size

    def laid_out(factors: Tensor) -> Tensor:
        dtype = packed.scale_dtype(scales.dtype, own_size)
        return factors.mT.index_select(-2, groups).to(dtype).contiguous()

    own_zeros = None if zeros is None else laid_out(zeros)
    return weight._replace(group_scales=laid_out(scales), zeros=own_zeros, group_size=own_size)


def _input_order(group_index: Tensor, group_size: int) -> Tensor | None:
    """The order of inputs that makes each group consecutive, or None if they are so already."""
    consecutive = torch.arange(len(group_index), device=group_index.device) // group_size
    if torch.equal(group_index.long(), consecutive):
        return None
    ranked, order = group_index.long().sort(stable=True)
    if not torch.equal(ranked, consecutive):
        raise ConfigError(f"its g_idx does not divide the inputs into groups of {group_size}")
    return order


def _map_tensors(
    weight: Packed[Tensor],
    change_codes: Callable[[Tensor], Tensor],
    change_factors: Callable[[Tensor], Tensor],
) -> Packed[Tensor]:
    """The factors are the scales and zeros, whose last axis is the outputs."""
    row_scales, group_scales, zeros = (
        None if factors is None else change_factors(factors)
        for factors in (weight.row_scales, weight.group_scales, weight.zeros)
    )
    codes = change_codes(weight.codes)
    return Packed(codes, row_scales, group_scales, zeros, weight.group_size, weight.table)
