"""bitsandbytes' NF4 and FP4: codes into a table, with a scale for each block of the flat weight."""

import functools
import json
import math
from array import array
from dataclasses import dataclass
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ....errors import ConfigError, UnsupportedModelError
from ....ops.packed import MIN_GROUP_SIZE
from .base import TINY, SavedTensors, Scheme, Unpacked, ceil_div, in_groups, nearest_codes

_FP4_LEVELS: Final = (0, 1 / 16, 8, 12, 4, 6, 2, 3, 0, -1 / 16, -8, -12, -4, -6, -2, -3)
TABLES: Final = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": tuple(array("f", (level / 12 for level in _FP4_LEVELS))),  # in float32, as files have it
}

_BLOCK_SIZE: Final = 64
_NESTED_BLOCK_SIZE: Final = 256
_CPU_STEPS: Final = 65_535


class _State(NamedTuple):
    """The settings that a weight carries as JSON, in a tensor of bytes."""

    outputs: int
    inputs: int
    block_size: int
    nested_block_size: int
    nested_offset: float


@dataclass(frozen=True)
class Bitsandbytes(Scheme):
    """A value is quant_map[code] * absmax. Nested scales are themselves codes, of 8 bits."""

    quant_type: str = "nf4"
    is_nested: bool = True

    @property
    def name(self) -> str:
        return self.quant_type.upper()

    def check(self, saved: SavedTensors) -> tuple[int, int]:
        state = self._state(saved)
        size = state.outputs * state.inputs
        # The codes may be saved under any dtype, for the sake of FSDP.
        storage = saved["weight"].dtype
        num_words = ceil_div(size, 2 * storage.itemsize)
        saved.expect("weight", [storage], (num_words, 1), (1, num_words))
        num_blocks = ceil_div(size, state.block_size)
        floats = {"weight.quant_map": 16}
        if self.is_nested:
            saved.expect("weight.absmax", [torch.uint8], (num_blocks,))
            floats["weight.nested_absmax"] = ceil_div(num_blocks, state.nested_block_size)
            floats["weight.nested_quant_map"] = 256
        else:
            floats["weight.absmax"] = num_blocks
        for part, length in floats.items():
            saved.expect(part, [torch.float32], (length,))
        saved.expect_only("weight", "weight.absmax", self._state_part, *floats)
        return state.outputs, state.inputs

    def unpack(self, saved: SavedTensors, device: torch.device) -> Unpacked:
        state = self._state(saved)
        octets = saved["weight"].to(device).flatten().view(torch.uint8)
        codes = torch.stack([octets >> 4, octets & 15], dim=-1).flatten()
        scales = saved["weight.absmax"].to(device)
        if self.is_nested:
            levels = saved["weight.nested_quant_map"].to(device)[scales.long()]
            largest = saved["weight.nested_absmax"].to(device)
            scales = _scaled(levels, largest, state.nested_block_size) + state.nested_offset
        table = saved["weight.quant_map"].tolist()
        return _by_rows(codes, scales, table, (state.outputs, state.inputs), state.block_size)

    def quantize(self, values: Tensor) -> Unpacked:
        """Each step rounds as bitsandbytes' does, since an adapter was trained on its values."""
        table = TABLES[self.quant_type]
        normalized, scales = _normalized(values.flatten(), _BLOCK_SIZE)
        codes = nearest_codes(normalized, table)
        if self.is_nested:
            scales = _through_8_bits(scales)
        outputs, inputs = values.shape
        return _by_rows(codes, scales, list(table), (outputs, inputs), _BLOCK_SIZE)

    @property
    def _state_part(self) -> str:
        return f"weight.quant_state.bitsandbytes__{self.quant_type}"

    def _state(self, saved: SavedTensors) -> _State:
        octets = saved[self._state_part]
        key = saved.keys[self._state_part]
        try:
            fields = json.loads(bytes(octets.tolist()))
            *experts, outputs, inputs = map(int, fields["shape"])
            state = _State(
                outputs,
                inputs,
                int(fields["blocksize"]),
                int(fields.get("nested_blocksize", _NESTED_BLOCK_SIZE)),
                float(fields["nested_offset"] if "weight.nested_absmax" in saved else 0),
            )
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise ConfigError(f"{key} cannot be read: {error!r}") from error
        if min(outputs, inputs, state.block_size, state.nested_block_size) < 1:
            raise ConfigError(f"{key} gives a size that is not positive")
        if experts:
            raise UnsupportedModelError(f"{key} is of fused experts, which is not supported")
        return state


def _by_rows(
    codes: Tensor, scales: Tensor, table: list[float], shape: tuple[int, int], block_size: int
) -> Unpacked:
    """A block may run on into the next row. It is then several smaller groups with one scale."""
    outputs, inputs = shape
    group_size = math.gcd(inputs, block_size)
    if group_size < MIN_GROUP_SIZE:
        raise ConfigError(
            f"bitsandbytes' blocks need a multiple of {MIN_GROUP_SIZE} inputs, and it has {inputs}"
        )
    size = outputs * inputs
    scales = scales.repeat_interleave(block_size // group_size)[: size // group_size]
    return Unpacked(
        codes[:size].view(shape),
        group_scales=scales.view(outputs, -1),
        group_size=group_size,
        table=table,
    )


def _normalized(flat: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Values from -1 to 1, and the largest magnitude of each block."""
    blocks = in_groups(flat, block_size)
    largest = blocks.abs().amax(-1)
    normalized = blocks * largest.clamp(min=TINY).reciprocal()[:, None]
    return normalized.flatten()[: len(flat)], largest


def _scaled(levels: Tensor, largest: Tensor, block_size: int) -> Tensor:
    return levels * largest.repeat_interleave(block_size)[: len(levels)]


def _through_8_bits(scales: Tensor) -> Tensor:
    """What nesting leaves of the scales."""
    offset = scales.mean()
    normalized, largest = _normalized(scales - offset, _NESTED_BLOCK_SIZE)
    if scales.device.type == "cpu":
        # There bitsandbytes rounds to a grid first, which moves about one code in 700.
        steps = ((normalized + 1) * 0.5 * _CPU_STEPS + 0.5).floor()
        normalized = 2 * steps / _CPU_STEPS - 1
    codes = nearest_codes(normalized, _nested_table())
    levels = _nested_levels(scales.device)[codes.long()]
    return _scaled(levels, largest, _NESTED_BLOCK_SIZE) + offset


@functools.cache
def _nested_table() -> tuple[float, ...]:
    """0, 1, and in each of seven decades the middles of twice as many steps as in the one below."""
    magnitudes: list[float] = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        magnitudes += ((edges[:-1] + edges[1:]) / 2 * 10 ** (decade - 6)).tolist()
    return tuple(sorted([0.0, 1.0, *magnitudes, *(-magnitude for magnitude in magnitudes)]))


@functools.cache
def _nested_levels(device: torch.device) -> Tensor:
    return torch.tensor(_nested_table(), dtype=torch.float32, device=device)
