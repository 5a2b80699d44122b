"""An adapter that is in a trainer's memory, as a source that can be read once."""

import copy
import dataclasses
import json
from collections.abc import Mapping
from typing import Self, cast

import torch
from torch import Tensor

from ..api.lora_request import InMemoryLoRARequest, LiveAdapter
from ..errors import quote, shorten
from ..model.hf.causal_lm import PreTrainedModel
from ..model.targets import AdapterTargets
from .failures import UnreadableError
from .peft import files
from .peft.live_model import adapter_tensors
from .sources import AdapterSource


class TensorSource(AdapterSource):
    """Lends the trainer's own tensors. Nothing may keep it, or them, after the read."""

    def __init__(self, request: InMemoryLoRARequest, targets: AdapterTargets) -> None:
        """Call it on the thread that brought the request, to wait for that thread's CUDA work."""
        weights = request.weights
        self._config = _as_json(weights.config)
        self._model_config: Mapping[str, object] = {}
        if isinstance(weights, LiveAdapter):
            model = cast(PreTrainedModel, weights.model)  # a PeftModel passes for the one in it
            vocab_sizes = (targets.embedding.out_features, targets.vocab_size)
            tensors = adapter_tensors(model, weights.adapter_name, self._config, vocab_sizes)
            self._model_config = _as_json({"id2label": getattr(model.config, "id2label", None)})
            self._tensors = _detached(tensors)
        else:
            self._tensors = _detached(weights.tensors)
        self._devices = {tensor.device for tensor in self._tensors.values()}
        gpus = [device for device in self._devices if device.type == "cuda"]
        self.is_on_gpu = bool(gpus)
        streams = {torch.cuda.current_stream(gpu) for gpu in gpus}
        if gpus and request.stream is not None:
            streams.add(cast(torch.cuda.Stream, request.stream))
        for stream in streams:
            stream.synchronize()

    def on(self, device: torch.device) -> Self:
        """This source, with copies of any tensors that are on other devices."""
        if self._devices <= {device}:
            return self
        moved = copy.copy(self)
        moved._tensors = {key: tensor.to(device) for key, tensor in self._tensors.items()}  # noqa: SLF001
        return moved

    def read_config(self) -> files.AdapterConfigJson:
        return self._config

    def read_tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def read_other_config(self, name: str) -> Mapping[str, object]:
        return self._model_config if name == files.MODEL_CONFIG else {}


def _detached(tensors: Mapping[str, object]) -> dict[str, Tensor]:
    """Views that autograd does not follow, of tensors whose values are all in this process."""
    if len(tensors) > files.MAX_TENSORS:
        count = f"{len(tensors):,} tensors, and the limit is {files.MAX_TENSORS:,}"
        raise UnreadableError(f"it has {count}")
    views = {}
    for key, tensor in tensors.items():
        if not isinstance(key, str) or not isinstance(tensor, Tensor):
            found = f"{quote(key)} to {type(tensor).__name__}"
            raise UnreadableError(f"it must map names to tensors, and maps {found}")
        view = views[key] = tensor.detach()
        if type(view) is not Tensor or view.is_meta:
            kind = "on the meta device" if view.is_meta else f"a {type(view).__name__}"
            raise UnreadableError(
                f"{quote(key)} is {kind}: gather a sharded or offloaded model's tensors, "
                "and pass them to from_tensors"
            )
    return views


def _as_json(config: object) -> files.AdapterConfigJson:
    """A config as it would be read back from its file: with no sets, tuples or enums."""
    try:
        fields: files.AdapterConfigJson = json.loads(json.dumps(config, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise UnreadableError(f"its config cannot be JSON: {shorten(str(error))}") from error
    return fields


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return sorted(value)
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"it holds {quote(value)}")
