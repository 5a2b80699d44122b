"""Reads a safetensors file into memory of our own.

The library maps the file, for its header even with `backend="pread"`, so a writer that truncates it
ends the process with SIGBUS. Given bytes, it holds the GIL, and with it the steps, while it copies.
"""

import io
import json
import math
import os
from typing import Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import quote
from ...utils.parallel import parallel_map, pieces

MAX_HEADER_BYTES: Final = 100_000_000
"""The format's own limit."""
_LENGTH_BYTES = 8
_BYTES_READ_AT_ONCE = 2**22
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_DIMENSIONS = 64


class Entry(NamedTuple):
    """One tensor of the header. Its bytes are counted from the header's end."""

    key: str
    dtype: torch.dtype
    shape: list[int]
    start: int
    stop: int


def read_header(file: io.BufferedReader, file_size: int) -> list[Entry]:
    """The file's tensors, which must fill the rest of it end to end. Raises ValueError."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > (limit := min(MAX_HEADER_BYTES, file_size - _LENGTH_BYTES)):
        raise ValueError(f"its header claims {length:,} bytes, of at most {max(limit, 0):,}")
    header = json.loads(file.read(length))
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    entries = [_entry(key, fields) for key, fields in header.items() if key != "__metadata__"]
    entries.sort(key=lambda entry: (entry.start, entry.stop))
    starts = [entry.start for entry in entries] + [file_size - _LENGTH_BYTES - length]
    if starts != [0] + [entry.stop for entry in entries]:
        raise ValueError("the tensors that its header lists are not the rest of the file")
    return entries


def read_tensors(file: io.BufferedReader, entries: list[Entry]) -> dict[str, Tensor]:
    """What follows the header, as views of one buffer. Raises ValueError."""
    # NumPy asks for huge pages, which are filled sooner.
    data = torch.from_numpy(np.empty(entries[-1].stop if entries else 0, np.uint8))
    _read_into(data.numpy().data, file)
    tensors = {}
    for key, dtype, shape, start, stop in entries:
        is_aligned = start % dtype.itemsize == 0
        own = data[start:stop] if is_aligned else data[start:stop].clone()
        tensors[key] = (
            own.view(dtype).view(shape) if stop > start else torch.empty(shape, dtype=dtype)
        )
    return tensors


def _read_into(buffer: memoryview, file: io.BufferedReader) -> None:
    """Fill a buffer with what comes next in the file, in parallel."""
    first = file.tell()

    def read(piece: slice) -> None:
        rest = buffer[piece]
        position = first + piece.start
        while rest:
            if not (count := os.preadv(file.fileno(), [rest], position)):
                raise ValueError("it ends before its last tensor")
            rest = rest[count:]
            position += count

    parallel_map(read, pieces(len(buffer), _BYTES_READ_AT_ONCE))


def _entry(key: str, fields: object) -> Entry:
    match fields:
        case {"dtype": str(name), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            dtype = _DTYPES.get(name)
            if dtype and _is_shape(shape) and math.prod(shape) * dtype.itemsize == stop - start:
                return Entry(key, dtype, shape, start, stop)
    raise ValueError(f"its header describes {quote(key)} as {quote(fields)}")


def _is_shape(sizes: list[object]) -> bool:
    return len(sizes) <= _MAX_DIMENSIONS and all(type(n) is int and 0 <= n < 2**63 for n in sizes)
