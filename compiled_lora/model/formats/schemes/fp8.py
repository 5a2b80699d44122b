"""FP8 values with a scale for the tensor, for each output, or for each block."""

from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor

from ....ops.packed import FP8, FP8_MAX
from .base import FLOATS, TINY, SavedTensors, Scheme, Unpacked, ceil_div, from_exponents, in_groups

_EXPONENTS: Final = (torch.float8_e8m0fnu, torch.uint8)
_INVERSE: Final = "weight_scale_inv"
"""Another name for `weight_scale`. It multiplies, too."""


@dataclass(frozen=True)
class Fp8(Scheme):
    """`weight` in e4m3, and `weight_scale` with one value for each block."""

    block_outputs: int | None = None
    block_inputs: int | None = None
    """None is all of them."""
    quantizes_inputs: bool = False

    @property
    def name(self) -> str:
        return "FP8"

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        outputs, inputs = saved.matrix("weight", FP8)
        rows, columns = self._grid(outputs, inputs)
        shapes: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]
        if columns == 1:
            shapes += [(rows,), ()] if rows == 1 else [(rows,)]
        saved.expect(_scale_part(saved), FLOATS + _EXPONENTS, *shapes)
        saved.expect_only("weight", _scale_part(saved))
        return outputs, inputs

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        values = saved["weight"].to(device, copy=True)
        scales = saved[_scale_part(saved)].to(device)
        scales = from_exponents(scales) if scales.dtype in _EXPONENTS else scales.float()
        grid = scales.reshape(self._grid(*values.shape))
        return self._with_scales(values, self._for_each_output(grid, len(values)))

    def quantize(self, values: Tensor) -> Unpacked:
        outputs, inputs = values.shape
        groups = in_groups(values, self.block_inputs or inputs)
        largest = in_groups(groups.abs().amax(-1).T, self.block_outputs or outputs).amax(-1).T
        # Given a number, a GPU would multiply by its reciprocal, and so differ from the CPU.
        grid = largest / torch.full_like(largest, FP8_MAX)
        scales = self._for_each_output(grid.clamp(min=TINY), outputs)
        scaled = (groups / scales[..., None]).clamp_(-FP8_MAX, FP8_MAX)
        return self._with_scales(scaled.flatten(1)[:, :inputs].to(FP8), scales)

    def outputs_first(self, saved: SavedTensors, *, of_experts: bool) -> SavedTensors:
        return saved.with_tensors({p: t.T for p, t in saved.tensors.items() if t.dim() == 2})

    def _grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """How many blocks there are each way. The last may be cut short."""
        rows = ceil_div(outputs, self.block_outputs or outputs)
        return rows, ceil_div(inputs, self.block_inputs or inputs)

    def _for_each_output(self, grid: Tensor, outputs: int) -> Tensor:
        return grid.repeat_interleave(self.block_outputs or outputs, dim=0)[:outputs]

    def _with_scales(self, values: Tensor, scales: Tensor) -> Unpacked:
        weight = Unpacked(values, quantizes_inputs=self.quantizes_inputs)
        if self.block_inputs is None:
            return weight._replace(row_scales=scales[:, 0])
        return weight._replace(group_scales=scales, group_size=self.block_inputs)


def _scale_part(saved: SavedTensors) -> str:
    return _INVERSE if _INVERSE in saved else "weight_scale"
