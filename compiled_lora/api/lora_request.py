"""Which adapters a request uses."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias, cast

from ..errors import RequestError, quote
from ..utils.checks import Checker
from .adapter_url import check_url

_check = Checker(RequestError)


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder, on the Hub, or at an fsspec URL such as `s3://bucket/sql`.

    The id names the loaded weights: a known id is not read again unless `load_inplace` is set.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False
    _: KW_ONLY
    base_model_name: str | None = None
    """A label, as in vLLM. The adapter's tensors decide whether it fits the model."""

    def __post_init__(self) -> None:
        _check.integer("lora_int_id", self.lora_int_id, 1)
        _check.flag("load_inplace (base_model_name goes by keyword)", self.load_inplace)
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            message = f"lora_path must be a folder, a URL or a Hub id, not {quote(self.lora_path)}"
            raise RequestError(message, "lora_path")
        check_url(os.fsdecode(self.lora_path))


class ScaledLoRA(NamedTuple):
    """One part of a mix."""

    lora: LoRARequest
    scale: float


@dataclass(frozen=True, init=False)
class LoRAMix:
    """Several adapters on one request: each one's delta is scaled, and the deltas are summed."""

    adapters: tuple[ScaledLoRA, ...]

    def __init__(self, adapters: Iterable[tuple[LoRARequest, float]]) -> None:
        pairs = _check.items("adapters", adapters, "a list of (LoRARequest, scale) pairs")
        parts = tuple(map(_checked_part, pairs))
        if not parts:
            raise RequestError("a LoRAMix needs at least one adapter", "adapters")
        object.__setattr__(self, "adapters", parts)


LoRAChoice: TypeAlias = LoRARequest | LoRAMix | None
"""What a `lora_request` argument may be. None is the base model."""


def parts_of(choice: LoRAChoice) -> tuple[ScaledLoRA, ...]:
    """Any choice of adapters, in the form of a mix."""
    match choice:
        case None:
            return ()
        case LoRARequest():
            return (ScaledLoRA(choice, 1.0),)
        case LoRAMix():
            return choice.adapters
    message = f"lora_request must be a LoRARequest, a LoRAMix or None, not {quote(choice)}"
    raise RequestError(message, "lora_request")


def _checked_part(part: object) -> ScaledLoRA:
    match part:
        case [LoRARequest() as lora, scale]:
            _check.number(f"scale of {lora.lora_name!r}", scale)
            return ScaledLoRA(lora, float(cast(float, scale)))
    message = f"a LoRAMix takes (LoRARequest, scale) pairs, not {quote(part)}"
    raise RequestError(message, "adapters")
