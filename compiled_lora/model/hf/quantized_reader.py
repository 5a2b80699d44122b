"""Makes the model's weights of a checkpoint's quantised tensors, if they agree with its config."""

import bisect
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...errors import ConfigError, UnsupportedModelError
from ..formats import WeightFormat
from ..formats.lazy import LazyWeight, Matrix, SavedMatrix, SelectedRows
from ..formats.methods import Method, ModuleInfo
from ..formats.schemes import SavedTensors, Scheme
from . import internals
from .linears import LINEAR_CLASSES, class_names, find_linears
from .multimodal import names_in_whole_model
from .quantized_keys import PACKED_PARTS, Source, split_key

logger = logging.getLogger(__name__)

_QUANTIZERS_PART: Final = re.compile("scale|zero|amax")


class QuantizedReader:
    """Checks quantised tensors against the config, and leaves their values in the files."""

    def __init__(self, method: Method, model: PreTrainedModel, device: torch.device) -> None:
        self._method = method
        self._model = model
        self._device = device
        self._linears = find_linears(model)
        self._in_whole = names_in_whole_model(model)

    def weight(self, name: str, saved: SavedTensors, *, is_flipped: bool = False) -> LazyWeight:
        """The model's parameter `name`. If `is_flipped`, the files have it transposed."""
        matrices = self._matrices(name, saved, self._is_transposed(name) != is_flipped)
        return self._lazy(name, [[matrix] for matrix in matrices])

    def converted(
        self,
        names: Mapping[str, str],
        conversion: internals.Conversion[Source],
        owner: PreTrainedModel,
    ) -> dict[str, LazyWeight]:
        """What a rule of transformers makes of quantised weights.

        `names` go from those of `owner`, whose rule it is, to the model's.
        """
        name = names[conversion.name]
        groups = [[_quantized(name, source) for source in own] for own in conversion.by_pattern()]
        if conversion.stacks_experts:
            halves = [[self._matrices(name, saved)[0] for saved in half] for half in groups]
            shapes = {matrix.shape for half in halves for matrix in half}
            if len(shapes) > 1 or len(set(map(len, halves))) > 1:
                raise ConfigError(f"the experts of {name} are not all there, or differ in shape")
            return {name: self._lazy(name, list(zip(*halves, strict=True)))}
        if conversion.only_transposes:
            saved = groups[0][0]
            is_flipped = conversion.transposes(_codes(saved).shape, owner)
            return {name: self.weight(name, saved, is_flipped=is_flipped)}
        return self._rearranged(names, conversion, owner)

    def check_whole_weights(
        self, weights: Mapping[str, WeightFormat], keys: Mapping[str, str]
    ) -> None:
        """Refuse, or else report, weights in floating point that the config calls quantised."""
        whole = []
        for name, linear in self._linears.items():
            if name not in weights or isinstance(weights[name], LazyWeight):
                continue
            # Writers pass over these without a word, or may have seen them as another class.
            is_passed_over = linear.module.is_head or linear.is_router or linear.is_kept_in_float32
            key = keys.get(name, name)
            if not is_passed_over and all(self._schemes(name, split_key(key)[0])):
                whole.append((key, linear.is_plain))
        if not whole:
            return
        has_any = any(isinstance(weight, LazyWeight) for weight in weights.values())
        for key, is_plain in whole:
            if not has_any or (is_plain and self._method.is_exhaustive):
                raise ConfigError(f"{key} is not quantised, but its config says that it is")
        logger.info(
            "%d weights, such as %s, are not quantised, though the config does not list them",
            len(whole),
            whole[0][0],
        )

    def check_unused(self, unused: Mapping[str, str]) -> None:
        """Refuse a quantiser's tensors in the model's own modules, such as AWQ's `act.scales`.

        `unused` goes from their keys to what the model would call them.
        """
        modules = {name for name, _ in self._model.named_modules(remove_duplicate=False)}
        modules |= set(map(self._in_whole, modules))
        for key, name in unused.items():
            module, _, part = name.rpartition(".")
            if module in modules and _QUANTIZERS_PART.search(part):
                raise UnsupportedModelError(
                    f"its quantiser has added {key}, which is not supported"
                )

    def _rearranged(
        self,
        names: Mapping[str, str],
        conversion: internals.Conversion[Source],
        owner: PreTrainedModel,
    ) -> dict[str, LazyWeight]:
        """Run the rule on the rows' numbers in place of their values, to see where each goes."""
        name = names[conversion.name]
        matrices: list[Matrix] = []
        starts = [0]

        def numbered(source: Source) -> Tensor:
            saved, first = _quantized(name, source), starts[-1]
            for matrix in (own := self._matrices(name, saved)):
                matrices.append(matrix)
                starts.append(starts[-1] + matrix.shape[0])
            numbers = torch.arange(first, starts[-1], dtype=torch.float64)
            rows = numbers.view(len(own), -1) if _has_experts(saved) else numbers
            return torch.stack([rows, -rows], dim=-1)  # two inputs, which must stay in their places

        def selections(numbers: list[int]) -> Iterator[Matrix]:
            for index, run in itertools.groupby(numbers, lambda n: bisect.bisect(starts, n) - 1):
                yield SelectedRows(matrices[index], torch.tensor(list(run)) - starts[index])

        of_numbers = conversion.with_sources(numbered)
        refusal = f"transformers makes {name} in a way that is not supported for quantised weights"
        try:
            results = of_numbers.apply(owner)
        except (RuntimeError, ValueError, LookupError) as error:
            raise UnsupportedModelError(f"{refusal}: {error}") from error
        weights = {}
        for made, result in results.items():
            rows = result[..., 0].abs()
            if not torch.equal(result, torch.stack([rows, -rows], dim=-1)):
                raise UnsupportedModelError(refusal)
            if made in names:
                if self._is_transposed(names[made]):
                    raise UnsupportedModelError(refusal)
                by_expert = rows.long().reshape(-1, rows.shape[-1]).tolist()
                parts = [list(selections(numbers)) for numbers in by_expert]
                weights[names[made]] = self._lazy(names[made], parts)
        return weights

    def _lazy(self, name: str, matrices: Sequence[Sequence[Matrix]]) -> LazyWeight:
        has_experts = len(matrices) > 1 or self._model.get_parameter_or_buffer(name).dim() == 3
        return LazyWeight(name, matrices, self._device, has_experts, self._is_transposed(name))

    def _is_transposed(self, name: str) -> bool:
        return name in self._linears and self._linears[name].is_transposed

    def _matrices(self, name: str, saved: SavedTensors, inputs_first: bool = False) -> list[Matrix]:
        """One, or one for each expert, in the first of the config's schemes that fits."""
        errors = []
        for scheme in filter(None, self._schemes(name, saved.module)):
            try:
                return [_matrix(scheme, saved, own, inputs_first) for own in _by_expert(saved)]
            except ConfigError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        key = saved.keys[min(saved.keys)]
        raise ConfigError(f"it has {key}, but its config says that this module is not quantised")

    def _schemes(self, name: str, saved_module: str) -> Iterator[Scheme | None]:
        """A config may use the files' name for a module, or the whole model's, or the text's."""
        module = self._module_info(name)
        for alias in dict.fromkeys((saved_module, self._in_whole(module.name), module.name)):
            yield self._method.scheme_for(module._replace(name=alias))

    def _module_info(self, name: str) -> ModuleInfo:
        if name in self._linears:
            return self._linears[name].module
        path = name.rpartition(".")[0]
        module = self._model.get_submodule(path)
        # A router was a Linear to the releases of transformers that many writers used.
        former = frozenset() if isinstance(module, nn.Embedding) else LINEAR_CLASSES
        return ModuleInfo(path, class_names(module) | former)


def _quantized(name: str, source: Source) -> SavedTensors:
    if isinstance(source, Tensor):
        raise UnsupportedModelError(f"only some parts of {name} are quantised")
    return source


def _matrix(scheme: Scheme, whole: SavedTensors, own: SavedTensors, inputs_first: bool) -> Matrix:
    if inputs_first:
        own = scheme.outputs_first(own, of_experts=_has_experts(whole))
    return SavedMatrix(scheme, scheme.check(own), own)


def _codes(saved: SavedTensors) -> Tensor:
    return saved[next((part for part in PACKED_PARTS if part in saved), "weight")]


def _has_experts(saved: SavedTensors) -> bool:
    return _codes(saved).dim() > 2


def _by_expert(saved: SavedTensors) -> list[SavedTensors]:
    """Fused experts' tensors, as views of each one's. A scale without that axis is of them all."""
    if not _has_experts(saved):
        return [saved]
    count = len(_codes(saved))
    stacked = {part: t for part, t in saved.tensors.items() if t.shape[:1] == (count,)}
    return [saved.with_tensors({p: t[e] for p, t in stacked.items()}) for e in range(count)]
