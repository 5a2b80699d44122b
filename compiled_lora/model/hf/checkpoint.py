"""A checkpoint's tensors under the model's names, mapped into memory and read only where used."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from ...api.config import EngineConfig
from ...errors import ConfigError
from ..formats import DenseWeight, PerExpertWeight, WeightFormat
from ..formats.methods import Method
from . import internals
from .multimodal import whole_model_of
from .quantized_keys import (
    PACKED_PARTS,
    GroupedTensors,
    Source,
    group_tensors,
    holds_codes,
    split_key,
)
from .quantized_reader import QuantizedReader

_CPU = torch.device("cpu")


class Checkpoint(NamedTuple):
    """What a checkpoint holds for a model."""

    weights: dict[str, WeightFormat]
    """By the name of the parameter or buffer."""
    unused: set[str]
    """Tensors that the model neither has nor expects to find."""
    is_body_alone: bool = False
    """Whether it was saved from the body's own class, which has no head."""
    keys: Mapping[str, str] = {}
    """What the files call each weight that is not made of several."""
    kv_cache_tensors: Mapping[str, Tensor] = {}
    """A quantiser's scales and the like for the KV cache, by their keys."""
    activation_scales: Sequence[str] = ()
    """The keys of a quantiser's static scales for activations."""
    saved: Mapping[str, Tensor] = {}
    """Every tensor of the files, by its key, for `tower_weights`."""


def open_checkpoint(
    config: EngineConfig,
    model: PreTrainedModel,
    key_mapping: dict[str, str] | None,
    method: Method | None = None,
    device: torch.device = _CPU,
) -> Checkpoint:
    """Map the files of `config.model`. `key_mapping` renames keys ahead of transformers' rules.

    For the text of a multimodal model, the whole model's rules come first. A checkpoint that was
    quantised by `method` gives weights that will be unpacked on `device`.
    """
    saved = map_files(config, model)
    wanted = model.state_dict().keys()
    reader = QuantizedReader(method, model, device) if method else None
    if reader:
        tensors = group_tensors(saved, {name.rpartition(".")[2] for name in wanted})
    else:
        tensors = GroupedTensors({**saved}, {}, [])
    others = tensors.sources
    of_whole = _Found({}, {}, {})
    if whole := whole_model_of(model):
        prefixes = whole.text_prefixes(model)
        names = {
            name: new + name.removeprefix(old)
            for name in whole.model.state_dict()
            for old, new in prefixes.items()
            if name.startswith(old) and new + name.removeprefix(old) in wanted
        }
        of_whole = _under_names_of(whole.model, others, None, names, reader)
        others = {key: others[key] for key in of_whole.unused}
    own = _under_names_of(model, others, key_mapping, {name: name for name in wanted}, reader)
    weights, keys = own.weights | of_whole.weights, own.keys | of_whole.keys
    if reader:
        reader.check_unused(own.unused)
        reader.check_unused(of_whole.unused)
        reader.check_whole_weights(weights, keys)
    else:
        _refuse_codes(model, weights, keys, own.unused)
    unused = {name for name in own.unused.values() if not internals.may_be_unused(model, name)}
    is_body_alone = any(f"{model.base_model_prefix}.{key}" in weights for key in saved)
    return Checkpoint(
        weights, unused, is_body_alone, keys, tensors.kv_cache, tensors.activation_scales, saved
    )


def tower_weights(
    saved: Mapping[str, Tensor], whole: PreTrainedModel, method: Method | None, device: torch.device
) -> dict[str, WeightFormat]:
    """A checkpoint's weights for a multimodal model from which the text model has been taken."""
    names = {name: name for name in whole.state_dict()}
    if method is None:
        return _under_names_of(whole, saved, None, names, None).weights
    sources = group_tensors(saved, {name.rpartition(".")[2] for name in names}).sources
    reader = QuantizedReader(method, whole, device)
    return _under_names_of(whole, sources, None, names, reader).weights


def map_files(config: EngineConfig, model: PreTrainedModel) -> dict[str, Tensor]:
    """Every tensor of `config.model`, by its key. The files are downloaded if need be."""
    saved: dict[str, Tensor] = {}
    paths = internals.checkpoint_files(
        config.model, config.revision, config.download_dir, model.config
    )
    for path in paths:
        try:
            saved |= load_state_dict(path)
        except Exception as error:  # a damaged pickle may raise anything
            raise ConfigError(f"{path} cannot be read: {error}") from error
    return saved


class _Found(NamedTuple):
    """What one model's rules make of a checkpoint."""

    weights: dict[str, WeightFormat]
    keys: dict[str, str]
    unused: dict[str, str]
    """From each other key to what that model would call it."""


def _under_names_of(
    owner: PreTrainedModel,
    sources: Mapping[str, Source],
    key_mapping: dict[str, str] | None,
    names: Mapping[str, str],
    reader: QuantizedReader | None,
) -> _Found:
    """The weights that `owner` would load and that `names` has, under the names that it gives."""
    renamed = internals.rename_tensors(sources, owner, key_mapping)
    keys = {names[name]: key for name, key in renamed.keys.items() if name in names}
    weights: dict[str, WeightFormat] = {}
    for name, key in keys.items():
        source = sources[key]
        if isinstance(source, Tensor):
            weights[name] = DenseWeight(source)
        else:
            assert reader
            weights[name] = reader.weight(name, source)
    for conversion in (c for c in renamed.conversions if c.name in names):
        if reader and not all(
            isinstance(s, Tensor) for own in conversion.by_pattern() for s in own
        ):
            weights |= reader.converted(names, conversion, owner)
        else:
            made = _converted(conversion.with_sources(_as_tensor), owner)
            weights |= {names[name]: weight for name, weight in made.items() if name in names}
    return _Found(weights, keys, renamed.unused)


def _as_tensor(source: Source) -> Tensor:
    assert isinstance(source, Tensor)
    return source


def _converted(
    conversion: internals.Conversion[Tensor], owner: PreTrainedModel
) -> Mapping[str, WeightFormat]:
    if not conversion.stacks_experts:
        return {name: DenseWeight(tensor) for name, tensor in conversion.apply(owner).items()}
    halves = conversion.by_pattern()
    shapes = {linear.shape for half in halves for linear in half}
    if len(shapes) > 1 or len(set(map(len, halves))) > 1:
        raise ConfigError(f"the experts of {conversion.name} are not all there, or differ in shape")
    return {conversion.name: PerExpertWeight(list(zip(*halves, strict=True)))}


def _refuse_codes(
    model: PreTrainedModel,
    weights: Mapping[str, WeightFormat],
    keys: Mapping[str, str],
    unused: Mapping[str, str],
) -> None:
    """Refuse quantised tensors that no config explains. Cast to floats, they would be nonsense."""
    found = [key for key in unused if split_key(key)[1] in (*PACKED_PARTS, "weight.absmax")]
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tensors = weights[name].tensors().values() if name in weights else ()
        if parameter.is_floating_point() and any(map(holds_codes, tensors)):
            found.append(keys.get(name, name))
    if found:
        raise ConfigError(f"{min(found)} is quantised, but its config has no quantization_config")
