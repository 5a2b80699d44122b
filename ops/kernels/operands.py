"""Turns an op's LoRA arguments into what the shrink and GEMM kernels take."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..layout import MAX_SLICES, LoRA, has_vector_columns

_T = TypeVar("_T")


def pad_slices(items: Sequence[_T]) -> tuple[_T, ...]:
    """Repeat the first item up to `MAX_SLICES`, so that one build serves any number of slices."""
    return (*items, *[items[0]] * (MAX_SLICES - len(items)))


class LoRAOperands(NamedTuple):
    """What shrink and expand work on: `layout.LoRA`, and the buffer between the two."""

    h: Tensor
    """[slices, rows, width]. Shrink writes it and expand reads it."""
    a: Tensor
    b: Tensor
    tile_tables: Sequence[Tensor]
    spans: Tensor
    scales: Tensor

    @classmethod
    def of(cls, lora: LoRA, h: Tensor) -> "LoRAOperands":
        return cls(
            h, lora.a, lora.b, lora.tile_tables, lora.spans.contiguous(), lora.scales.contiguous()
        )

    @property
    def table_stride(self) -> int:
        """The distance between two tiles' entries, which a kernel takes once for all slices."""
        strides = {table.stride() for table in self.tile_tables}
        stride, inner = strides.pop()
        if strides or inner != 1:
            raise ValueError("a linear's tile tables must share a stride, with adjacent columns")
        return stride


def expand_arguments(lora: LoRAOperands | None) -> dict[str, object]:
    """The keyword arguments that a GEMM kernel takes for `blocks.add_lora`."""
    if lora is None:
        pointers = ("h", "b", "tile_tables", "spans", "scales")
        numbers = ("width", "num_tiles", "table_stride", "b_stride", "VECTORS")
        return {**dict.fromkeys(pointers), **dict.fromkeys(numbers, 0)}
    return {
        "h": lora.h,
        "b": lora.b,
        "tile_tables": pad_slices(lora.tile_tables),
        "spans": lora.spans,
        "scales": lora.scales,
        "width": lora.h.shape[2],
        "num_tiles": len(lora.scales),
        "table_stride": lora.table_stride,
        "b_stride": lora.b.shape[1],
        "VECTORS": has_vector_columns(lora.tile_tables[0]),
    }


def with_dense_rows(x: Tensor) -> Tensor:
    """x itself if each row is contiguous, as in a slice of a projection's outputs, or a copy."""
    return x if x[0].is_contiguous() else x.contiguous()


def with_row_stride(x: Tensor) -> Tensor:
    """A contiguous matrix, fit for a descriptor: to torch, a lone row may have any stride."""
    return x.as_strided(x.shape, (x.shape[1], 1))
