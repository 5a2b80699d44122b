"""Chooses the device and the dtype that the settings name, and works on that device."""

import contextlib
from collections.abc import Iterator

import torch

from ..api.config import DTYPES
from ..errors import ConfigError


def choose_device(name: str) -> torch.device:
    """The device that a setting names, with its index if it is a GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdecimal()):
        message = f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}"
        raise ConfigError(message, "device")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"device is {name!r}, but torch sees {count} GPUs", "device")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def prepare_in_background(name: str) -> None:
    """If a setting names a GPU, let Triton get ready for it while the caller goes on."""
    if name != "cpu" and torch.cuda.is_available():
        from ..ops.kernels import gpu

        gpu.prepare_in_background()


def choose_dtype(name: str, saved_dtype: object, device: torch.device) -> torch.dtype:
    """The dtype that a setting names. 'auto' keeps a checkpoint's 16 bits on a GPU."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, DTYPES[name])
        return dtype
    if device.type == "cuda" and isinstance(saved_dtype, torch.dtype) and saved_dtype.itemsize == 2:
        return saved_dtype
    return torch.float32


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU this thread's current one, in the block."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from this seed in the block, and leave the program's own random numbers as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(seed)
        yield
