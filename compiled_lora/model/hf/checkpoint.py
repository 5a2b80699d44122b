"""A checkpoint's tensors under the model's names, mapped into memory and read only where used."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from ...api.config import EngineConfig
from ...errors import ConfigError
from ..formats import DenseWeight, PerExpertWeight, WeightFormat
from . import internals
from .multimodal import whole_model_of


class Checkpoint(NamedTuple):
    """What a checkpoint holds for a model."""

    weights: dict[str, WeightFormat]
    """By the name of the parameter or buffer."""
    unused: set[str]
    """Tensors that the model neither has nor expects to find."""
    is_body_alone: bool = False
    """Whether it was saved from the body's own class, which has no head."""


def open_checkpoint(
    config: EngineConfig, model: PreTrainedModel, key_mapping: dict[str, str] | None
) -> Checkpoint:
    """Map the files of `config.model`. `key_mapping` renames keys ahead of transformers' rules.

    For the text of a multimodal model, the whole model's rules come first.
    """
    saved: dict[str, Tensor] = {}
    for path in internals.checkpoint_files(config.model, config.revision, model.config):
        try:
            saved |= load_state_dict(path)
        except Exception as error:  # a damaged pickle may raise anything
            raise ConfigError(f"{path} cannot be read: {error}") from error
    weights: dict[str, WeightFormat] = {}
    others = saved
    if whole := whole_model_of(model):
        of_whole, unused_by_whole = _under_names_of(whole.model, saved, None)
        for old, new in whole.text_prefixes(model).items():
            weights |= {
                new + n.removeprefix(old): w for n, w in of_whole.items() if n.startswith(old)
            }
        others = {key: saved[key] for key in unused_by_whole}
    own, unused_keys = _under_names_of(model, others, key_mapping)
    wanted = model.state_dict().keys()
    weights = {name: weight for name, weight in (own | weights).items() if name in wanted}
    unused = {name for name in unused_keys.values() if not internals.may_be_unused(model, name)}
    is_body_alone = any(f"{model.base_model_prefix}.{key}" in weights for key in saved)
    return Checkpoint(weights, unused, is_body_alone)


def _under_names_of(
    model: PreTrainedModel, saved: Mapping[str, Tensor], key_mapping: dict[str, str] | None
) -> tuple[dict[str, WeightFormat], dict[str, str]]:
    """The weights that this model would load, and the other keys with what it would call them."""
    renamed = internals.rename_tensors(saved, model, key_mapping)
    weights: dict[str, WeightFormat] = {n: DenseWeight(t) for n, t in renamed.as_saved.items()}
    for name, conversion in renamed.conversions.items():
        if conversion.stacks_experts:
            weights[name] = _per_expert(name, conversion)
        else:
            weights |= {n: DenseWeight(t) for n, t in conversion.apply(name, model).items()}
    return weights, renamed.unused


def _per_expert(name: str, conversion: internals.Conversion) -> PerExpertWeight:
    halves = [conversion.sources.get(pattern, []) for pattern in conversion.rule.source_patterns]
    shapes = {linear.shape for half in halves for linear in half}
    if len(shapes) > 1 or len(set(map(len, halves))) > 1:
        raise ConfigError(f"the experts of {name} are not all there, or differ in shape")
    return PerExpertWeight(list(zip(*halves, strict=True)))
