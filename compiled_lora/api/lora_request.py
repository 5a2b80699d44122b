"""Which adapters a request uses."""

import itertools
import os
import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, TypeAlias, cast

from ..errors import RequestError, quote
from ..utils.checks import Checker
from .adapter_url import check_url

_check = Checker(RequestError)
_serial_numbers = itertools.count(1)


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

    @staticmethod
    def from_tensors(
        name: str,
        id: int,
        tensors: Mapping[str, object],
        config: object,
        load_inplace: bool = False,
    ) -> "LoRARequest":
        """An adapter from PEFT's state dict, on any device, and a `LoraConfig` or a dict of one.

        The engine copies the tensors when it reads the request. The trainer may then write again.
        """
        if not isinstance(tensors, Mapping):
            message = f"tensors must be a state dict, not a {type(tensors).__name__}"
            raise RequestError(message, "tensors")
        if not isinstance(config, Mapping) and not hasattr(config, "peft_type"):
            message = f"config must be a LoraConfig or a dict, not {quote(config)}"
            raise RequestError(message, "config")
        return _in_memory(name, id, StateDict(tensors, config), load_inplace)

    @staticmethod
    def from_peft(
        name: str,
        id: int,
        model: object,
        adapter_name: str = "default",
        load_inplace: bool = False,
    ) -> "LoRARequest":
        """One adapter of a live `PeftModel`, as PEFT would save it when the engine reads this."""
        while not hasattr(model, "peft_config") and hasattr(model, "module"):  # as DDP wraps it
            model = model.module
        configs = getattr(model, "peft_config", None)
        if not isinstance(configs, Mapping):
            raise RequestError(f"model must be a PeftModel, not a {type(model).__name__}", "model")
        _check.text("adapter_name", adapter_name)
        if adapter_name not in configs:
            message = f"the model has no adapter {quote(adapter_name)}, only {quote([*configs])}"
            raise RequestError(message, "adapter_name")
        weights = LiveAdapter(model, adapter_name, configs[adapter_name])
        return _in_memory(name, id, weights, load_inplace)

    @property
    def origin(self) -> Hashable:
        """Equal for two requests that would read the same weights."""
        return str(self.lora_path)


class StateDict(NamedTuple):
    """The arguments of `from_tensors`."""

    tensors: Mapping[str, object]
    config: object


class LiveAdapter(NamedTuple):
    """One adapter of a model that PEFT has adapted."""

    model: object
    adapter_name: str
    config: object


@dataclass(frozen=True, kw_only=True)
class InMemoryLoRARequest(LoRARequest):
    """An adapter in a trainer's memory. Its `lora_path` is only a label, which no other has."""

    weights: StateDict | LiveAdapter = field(compare=False, repr=False)
    stream: object = field(compare=False, repr=False)
    """The CUDA stream that was current when it was made, since another thread may read it."""

    @property
    def origin(self) -> Hashable:
        weights = self.weights
        holder = weights.model if isinstance(weights, LiveAdapter) else weights.tensors
        return id(holder), id(weights.config)


def _in_memory(
    name: str, lora_id: int, weights: StateDict | LiveAdapter, load_inplace: bool
) -> LoRARequest:
    torch = sys.modules.get("torch")  # whoever has tensors has imported it
    stream = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None
    label = f"<tensors {next(_serial_numbers)}>"
    return InMemoryLoRARequest(name, lora_id, label, load_inplace, weights=weights, stream=stream)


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


def quote_names(choice: LoRAChoice) -> str:
    """The adapters' names as messages give them, such as `'sql' + 'tone'`. Empty for none."""
    return " + ".join(sorted({repr(part.lora.lora_name) for part in parts_of(choice)}))


def _checked_part(part: object) -> ScaledLoRA:
    match part:
        case [LoRARequest() as lora, scale]:
            _check.number(f"scale of {lora.lora_name!r}", scale)
            return ScaledLoRA(lora, float(cast(float, scale)))
    message = f"a LoRAMix takes (LoRARequest, scale) pairs, not {quote(part)}"
    raise RequestError(message, "adapters")
