"""4-bit floats (E2M1), two to a byte with the first in its low half: MXFP4 and NVFP4."""

from dataclasses import dataclass
from typing import ClassVar, Final

import torch
from torch import Tensor

from ....ops.packed import FP8, FP8_MAX
from .base import (
    FLOATS,
    TINY,
    SavedTensors,
    Scheme,
    Unpacked,
    ceil_div,
    from_exponents,
    in_groups,
    nearest_codes,
    nibbles,
)

_MAGNITUDES: Final = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1: Final = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))


@dataclass(frozen=True)
class _Fp4(Scheme):
    """Each group has a scale of one byte, which bfloat16 holds exactly."""

    group_size: ClassVar[int]
    codes_part: str = "weight_packed"
    scales_part: str = "weight_scale"

    def _check_groups(self, saved: SavedTensors, *scale_dtypes: torch.dtype) -> tuple[int, int]:
        outputs, num_bytes = saved.matrix(self.codes_part, torch.uint8)
        inputs = 2 * num_bytes
        saved.expect(self.scales_part, scale_dtypes, (outputs, ceil_div(inputs, self.group_size)))
        return outputs, inputs

    def _needed_scales(self, values: Tensor) -> Tensor:
        largest = in_groups(values, self.group_size).abs().amax(-1)
        return (largest / _MAGNITUDES[-1]).clamp(min=TINY)

    def _codes(self, values: Tensor, scales: Tensor) -> Tensor:
        scaled = in_groups(values, self.group_size) / scales[..., None].clamp(min=TINY)
        return nearest_codes(scaled, _E2M1).flatten(1)[:, : values.shape[1]]

    def _unpacked(self, codes: Tensor, scales: Tensor, overall: Tensor | None = None) -> Unpacked:
        row_scales = None if overall is None else overall.reshape(1).expand(len(codes))
        return Unpacked(codes, row_scales, scales.bfloat16(), self.group_size, table=_E2M1)


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    """A power of two for each 32 inputs."""

    group_size = 32

    @property
    def name(self) -> str:
        return "MXFP4"

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        shape = self._check_groups(self._flattened(saved), torch.uint8, torch.float8_e8m0fnu)
        saved.expect_only(self.codes_part, self.scales_part)
        return shape

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        codes = nibbles(self._flattened(saved)[self.codes_part].to(device))
        return self._unpacked(codes, from_exponents(saved[self.scales_part].to(device)))

    def quantize(self, values: Tensor) -> Unpacked:
        scales = self._needed_scales(values).log2().ceil().exp2()
        return self._unpacked(self._codes(values, scales), scales)

    def outputs_first(self, saved: SavedTensors, *, of_experts: bool) -> SavedTensors:
        return saved  # gpt-oss saves them so, though its parameters are the other way round

    def _flattened(self, saved: SavedTensors) -> SavedTensors:
        """gpt-oss gives each group's bytes an axis of their own."""
        codes = saved[self.codes_part]
        is_grouped = codes.shape[2:] == (self.group_size // 2,)
        return saved.with_tensors({self.codes_part: codes.flatten(1)}) if is_grouped else saved


@dataclass(frozen=True)
class Nvfp4(_Fp4):
    """An FP8 scale for each 16 inputs, and one more for the tensor."""

    group_size = 16
    overall_part: str = "weight_global_scale"
    overall_divides: bool = True
    """It does in compressed-tensors. In ModelOpt it multiplies."""

    @property
    def name(self) -> str:
        return "NVFP4"

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        shape = self._check_groups(saved, FP8)
        saved.expect(self.overall_part, FLOATS, (), (1,), (1, 1))
        saved.expect_only(self.codes_part, self.scales_part, self.overall_part)
        return shape

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        overall = saved[self.overall_part].to(device, torch.float32)
        return self._unpacked(
            nibbles(saved[self.codes_part].to(device)),
            saved[self.scales_part].to(device),
            1 / overall if self.overall_divides else overall,
        )

    def quantize(self, values: Tensor) -> Unpacked:
        needed = self._needed_scales(values)
        overall = needed.max() / FP8_MAX
        scales = (needed / overall).clamp(max=FP8_MAX).to(FP8).float()
        return self._unpacked(self._codes(values, scales * overall), scales, overall)
