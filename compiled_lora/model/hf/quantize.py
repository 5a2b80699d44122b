"""Chooses the weights that are quantised as they load, or that are made up in a quantised form."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Final

import torch
from transformers import PreTrainedModel

from ...api.config import EngineConfig
from ..formats import WeightFormat
from ..formats.lazy import DenseMatrix, LazyWeight, Matrix, RandomMatrix
from ..formats.methods import Method
from ..formats.schemes import Bitsandbytes, Fp8, Scheme
from . import internals
from .linears import LinearWeight, find_linears
from .multimodal import names_in_whole_model, whole_model_of

logger = logging.getLogger(__name__)

_USUAL_DEVIATION: Final = 0.02


def quantize_weights(
    config: EngineConfig,
    method: Method | None,
    model: PreTrainedModel,
    saved: Mapping[str, WeightFormat] | None,
    device: torch.device,
) -> dict[str, LazyWeight]:
    """The weights that `method`, or else the setting, quantises: the saved ones, or random ones."""
    choose = _by_method(method, model) if method else _by_setting(config, model)
    num_names = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    deviation = getattr(model.config, "initializer_range", None) or _USUAL_DEVIATION

    def matrix(name: str, linear: LinearWeight, scheme: Scheme, expert: int | None) -> Matrix:
        *_, rows, columns = model.get_parameter(name).shape
        shape = (columns, rows) if linear.is_transposed else (rows, columns)
        if saved is not None:
            return DenseMatrix(scheme, shape, saved[name], expert, linear.is_transposed)
        seed = zlib.crc32(f"{config.seed} {name} {expert}".encode())
        return RandomMatrix(scheme, shape, deviation, seed)

    weights = {}
    for name, linear in find_linears(model).items():
        parameter = model.get_parameter(name)
        scheme = choose(linear)
        if scheme is None or num_names[parameter] > 1 or (saved is not None and name not in saved):
            continue
        has_experts = linear.module.is_expert
        experts = range(len(parameter)) if has_experts else [None]
        matrices = [[matrix(name, linear, scheme, expert)] for expert in experts]
        weights[name] = LazyWeight(name, matrices, device, has_experts, linear.is_transposed)
    return weights


def _by_setting(
    config: EngineConfig, model: PreTrainedModel
) -> Callable[[LinearWeight], Scheme | None]:
    if config.quantization == "fp8":
        fp8 = Fp8(block_outputs=1, quantizes_inputs=True)
        return lambda linear: None if _is_delicate(linear) or linear.module.is_head else fp8
    assert config.quantization == "bitsandbytes"
    if any(linear.module.is_expert for linear in find_linears(model).values()):
        logger.warning(
            "the experts stay in %s, as they do when transformers uses bitsandbytes", model.dtype
        )
    converts = internals.quantizer_converts(model)
    nf4 = Bitsandbytes("nf4", is_nested=True)
    return lambda linear: nf4 if linear.is_plain and converts(linear.module.name) else None


def _by_method(method: Method, model: PreTrainedModel) -> Callable[[LinearWeight], Scheme | None]:
    """What a checkpoint with this config most likely has."""
    in_whole = names_in_whole_model(model)
    # A multimodal checkpoint may have a name for its head that the model does not know.
    decides_on_head = method.is_exhaustive and whole_model_of(model) is None

    def choose(linear: LinearWeight) -> Scheme | None:
        if _is_delicate(linear) or (linear.module.is_head and not decides_on_head):
            return None
        return method.scheme_for(linear.module._replace(name=in_whole(linear.module.name)))

    return choose


def _is_delicate(linear: LinearWeight) -> bool:
    return linear.is_router or linear.is_kept_in_float32
