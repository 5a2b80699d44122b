"""4-bit integers with a scale for each group, as compressed-tensors, AWQ and GPTQ pack them."""

from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor

from ....ops.packed import DEFAULT_ZERO
from .base import FLOATS, SavedTensors, Scheme, Unpacked, ceil_div, in_groups, nibbles

_PER_WORD: Final = 8
_LARGEST_CODE: Final = 15
_ONE_IN_EACH_NIBBLE: Final = 0x11111111
_INDICES: Final = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Int4(Scheme):
    """A value is (code - zero) * scale."""

    group_size: int | None
    """None is all of a row."""
    is_symmetric: bool
    """Whether every zero is 8."""
    scale_dtype: torch.dtype = torch.float16
    """That of `quantize`. Saved scales keep their own."""

    def quantize(self, values: Tensor) -> Unpacked:
        inputs = values.shape[1]
        groups = in_groups(values, self.group_size or inputs)
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        width = 2 * torch.maximum(-low, high) if self.is_symmetric else high - low
        smallest = torch.finfo(self.scale_dtype).tiny
        scales = (width / _LARGEST_CODE).clamp(min=smallest).to(self.scale_dtype)
        zeros = None if self.is_symmetric else _as_codes(-low / scales)
        offsets = DEFAULT_ZERO if zeros is None else zeros[..., None]
        codes = _as_codes(groups / scales[..., None] + offsets)
        return self._unpacked(codes.flatten(1)[:, :inputs], scales, zeros)

    def _num_groups(self, inputs: int) -> int:
        return ceil_div(inputs, self.group_size or inputs)

    def _unpacked(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, group_index: Tensor | None = None
    ) -> Unpacked:
        size = self.group_size or codes.shape[1]
        return Unpacked(
            codes, group_scales=scales, group_size=size, zeros=zeros, group_index=group_index
        )


@dataclass(frozen=True)
class PackedInt4(_Int4):
    """compressed-tensors' W4A16. Codes are packed along the inputs, and zeros along the outputs."""

    has_group_index: bool = False

    @property
    def name(self) -> str:
        return "W4A16"

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        outputs, num_words = saved.matrix("weight_packed", torch.int32)
        saved.expect("weight_shape", _INDICES, (2,))
        stated_outputs, inputs = saved["weight_shape"].tolist()
        if (stated_outputs, ceil_div(inputs, _PER_WORD)) != (outputs, num_words):
            found = f"is {[stated_outputs, inputs]}"
            raise saved.contradiction("weight_shape", found, "the shape of the packed codes")
        num_groups = self._num_groups(inputs)
        saved.expect("weight_scale", FLOATS, (outputs, num_groups))
        parts = ["weight_packed", "weight_shape", "weight_scale"]
        if not self.is_symmetric:
            parts.append("weight_zero_point")
            saved.expect(parts[-1], [torch.int32], (ceil_div(outputs, _PER_WORD), num_groups))
        if self.has_group_index:
            parts.append("weight_g_idx")
            saved.expect(parts[-1], _INDICES, (inputs,))
        saved.expect_only(*parts)
        return outputs, inputs

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        outputs, inputs = saved["weight_shape"].tolist()
        codes = nibbles(saved["weight_packed"].to(device))[:, :inputs]
        zeros = None
        if not self.is_symmetric:
            zeros = nibbles(saved["weight_zero_point"].to(device).T).T[:outputs]
        group_index = saved["weight_g_idx"] if self.has_group_index else None
        return self._unpacked(codes, saved["weight_scale"].to(device), zeros, group_index)


@dataclass(frozen=True)
class Awq(_Int4):
    """AWQ's GEMM layout. Inputs come first, and codes and zeros are packed along the outputs."""

    @property
    def name(self) -> str:
        return "AWQ"

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        inputs, num_words = saved.matrix("qweight", torch.int32)
        outputs = num_words * _PER_WORD
        saved.expect("scales", FLOATS, (self._num_groups(inputs), outputs))
        saved.expect("qzeros", [torch.int32], (self._num_groups(inputs), num_words))
        saved.expect_only("qweight", "scales", "qzeros")
        return outputs, inputs

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        codes, zeros = (_awq_nibbles(saved[part].to(device)).T for part in ("qweight", "qzeros"))
        return self._unpacked(codes.contiguous(), saved["scales"].to(device).T, zeros)


@dataclass(frozen=True)
class Gptq(_Int4):
    """GPTQ. Inputs come first; codes are packed along them, and zeros along the outputs."""

    is_v2: bool = False
    """The first version stores each zero less one."""
    has_activation_order: bool = False

    @property
    def name(self) -> str:
        return "GPTQ"

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        num_words, outputs = saved.matrix("qweight", torch.int32)
        inputs = num_words * _PER_WORD
        num_groups = self._num_groups(inputs)
        saved.expect("scales", FLOATS, (num_groups, outputs))
        saved.expect("qzeros", [torch.int32], (num_groups, ceil_div(outputs, _PER_WORD)))
        if self.has_activation_order or "g_idx" in saved:
            saved.expect("g_idx", _INDICES, (inputs,))
        saved.expect_only("qweight", "scales", "qzeros", "g_idx")
        if self.is_symmetric and (self._zeros(saved["qzeros"], outputs) != DEFAULT_ZERO).any():
            version = "gptq_v2" if self.is_v2 else "gptq"
            expected = f"symmetric ones in the format {version!r}"
            raise saved.contradiction("qzeros", f"has zeros other than {DEFAULT_ZERO}", expected)
        return outputs, inputs

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        codes = nibbles(saved["qweight"].to(device).T)
        zeros = None if self.is_symmetric else self._zeros(saved["qzeros"].to(device), len(codes))
        group_index = saved.tensors.get("g_idx")
        return self._unpacked(codes, saved["scales"].to(device).T, zeros, group_index)

    def _zeros(self, words: Tensor, outputs: int) -> Tensor:
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbour.
        return nibbles(words if self.is_v2 else words + _ONE_IN_EACH_NIBBLE).T[:outputs]


def _as_codes(values: Tensor) -> Tensor:
    return values.round().clamp_(0, _LARGEST_CODE).to(torch.uint8)


def _awq_nibbles(words: Tensor) -> Tensor:
    """A word holds its four even columns, and then its four odd ones."""
    return torch.unflatten(nibbles(words), -1, (-1, 2, 4)).mT.flatten(-3)
