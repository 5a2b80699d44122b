"""The linear that a `SEQ_CLS` adapter has in place of the model's head, and its labels' names."""

from collections.abc import Mapping
from typing import Final

from ...model.targets import AdapterTargets
from .config import PeftConfig
from .deltas import Classifier, merged
from .keys import CLASSIFIERS, SUPERSEDED, LoRALayer, MatchReport, SortedTensors
from .pairs import AdaptedModule, read_pair

MAX_LABELS: Final = 2**16


def take_classifier(
    found: SortedTensors, config: PeftConfig, targets: AdapterTargets, report: MatchReport
) -> Classifier | None:
    """Take a classifier's tensors out of `found`, and merge any LoRA that it has into it."""
    copies = found.base_copies | found.own_copies
    module = next((name for name in CLASSIFIERS if f"{name}.weight" in copies), None)
    if module is None:
        return None
    weight = copies[f"{module}.weight"]
    bias = copies.get(f"{module}.bias")
    roles = found.lora.pop(LoRALayer(module), {})
    for group in (found.base_copies, found.own_copies):
        for name in (f"{module}.weight", f"{module}.bias"):
            if saved := group.pop(name, None):
                report.destinations[saved.key] = SUPERSEDED
    for saved in filter(None, (weight, bias, *roles.values())):
        report.destinations[saved.key] = "the adapter's own classifier"

    classifier = Classifier(weight.tensor, bias.tensor if bias else None)
    num_labels = min(len(weight.tensor), MAX_LABELS) if weight.tensor.dim() == 2 else 1
    hidden_size = targets.head.in_features
    fits = report.check_shape(weight, num_labels or 1, hidden_size)
    if not fits or (bias and not report.check_shape(bias, num_labels)) or not roles:
        return classifier
    adapted = AdaptedModule(weight.module_names, num_labels, hidden_size)
    return Classifier(*merged(*classifier, read_pair(roles, adapted, config, report)))


def label_names(model_config: Mapping[str, object], num_labels: int) -> tuple[str, ...]:
    """The names in a model config's `id2label`, if it has one for each label and no more."""
    by_id = model_config.get("id2label")
    ids = [str(index) for index in range(num_labels)]
    if not isinstance(by_id, dict) or by_id.keys() != set(ids) or None in by_id.values():
        return ()
    return tuple(str(by_id[each]) for each in ids)
