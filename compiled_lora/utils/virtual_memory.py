"""GPU memory that can be given back and taken again at the same addresses, by NVIDIA's driver."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

_OUT_OF_MEMORY = 2
_PINNED = 1
_ON_DEVICE = 1
_READ_WRITE = 3


class _Location(ctypes.Structure):
    """`CUmemLocation`."""

    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    """`CUmemAllocationProp`."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("windows_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """`CUmemAccessDesc`."""

    _fields_ = (("location", _Location), ("flags", c_int))


class VirtualMemory:
    """Ranges of addresses, each with or without memory behind it. Sizes are multiples of 2 MiB.

    Its methods work in the calling thread's current CUDA context.
    """

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._mapped: set[int] = set()
        self.allocator_functions = (
            ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(self._allocate),
            ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(self._free),
        )
        """To allocate and to free, as a pluggable allocator of torch's must have them."""

    def is_mapped(self, address: int) -> bool:
        return address in self._mapped

    def map(self, address: int, size: int, device: int) -> None:
        """Put memory behind a range. Raises MemoryError if the device has too little."""
        location = _Location(_ON_DEVICE, device)
        handle = c_uint64()
        properties = _Properties(type=_PINNED, location=location)
        self._call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), c_uint64())
        try:
            self._call(
                "cuMemMap", c_uint64(address), c_size_t(size), c_size_t(), handle, c_uint64()
            )
        finally:
            self._call("cuMemRelease", handle)  # so that it lasts as long as it is mapped
        self._mapped.add(address)
        access = _Access(location, _READ_WRITE)
        self._call("cuMemSetAccess", c_uint64(address), c_size_t(size), byref(access), c_size_t(1))

    def unmap(self, address: int, size: int) -> None:
        """Give a range's memory back, if it has any. No kernel may be using it."""
        if address in self._mapped:
            self._mapped.remove(address)
            self._call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def copy(self, target: int, source: int, size: int) -> None:
        """Start to copy between a mapped range and the host, in the default stream."""
        self._call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), None)

    def zero(self, address: int, size: int) -> None:
        """Start to fill a mapped range with zeros, in the default stream."""
        self._call("cuMemsetD32Async", c_uint64(address), c_uint(), c_size_t(size // 4), None)

    def _allocate(self, size: int, device: int, stream: int | None) -> int | None:
        address = c_uint64()
        try:
            anywhere = (c_size_t(), c_uint64(), c_uint64())
            self._call("cuMemAddressReserve", byref(address), c_size_t(size), *anywhere)
            self.map(address.value, size, device)
        except MemoryError:
            self._free(address.value, size, device, stream)
            return None  # for which torch raises its own error
        return address.value

    def _free(self, address: int, size: int, device: int, stream: int | None) -> None:
        self._driver.cuCtxSynchronize()  # as cudaFree does, on which torch relies
        self.unmap(address, size)
        self._driver.cuMemAddressFree(c_uint64(address), c_size_t(size))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed with CUDA error {status}")


@functools.cache
def virtual_memory() -> VirtualMemory:
    """The process's one instance. It outlives Python, since torch may free memory that late."""
    memory = VirtualMemory()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory
