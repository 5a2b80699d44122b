"""The meaning of `adapter_config.json`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import check_flag, check_integer, check_number
from ..ops.layout import MAX_RANK

_APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_CHECKED = {"bias", "init_lora_weights", "task_type"}
# These describe training, or say which modules have tensors, which the tensors' names say too.
_INERT = {
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
}
_KEEP_BASE_WEIGHTS = (None, True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Settings:
    rank: int
    alpha: float
    rslora: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]

    def rank_of(self, module: str) -> int:
        return int(_lookup(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _lookup(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rslora else rank)


def _lookup(patterns: Mapping[str, float], module: str, default: float) -> float:
    """PEFT's rule: the first pattern that matches whole trailing parts of the name."""
    matches = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matches, default)


def parse(config: Mapping[str, Any], reasons: list[str]) -> Settings | None:
    """Append each objection to `reasons`. None if the tensors cannot even be interpreted."""
    if "lora_parameters" in config or "fine_tune_type" in config:
        reasons.append("it is in MLX's format: convert it to PEFT's")
        return None
    if (kind := config.get("peft_type")) not in (None, "LORA"):
        reasons.append(f"peft_type is {kind!r}, and only 'LORA' is supported")
        return None
    reasons += _unsupported(config)
    if errors := _malformed(config):
        reasons += errors
        return None
    return Settings(
        config["r"],
        config["lora_alpha"],
        bool(config.get("use_rslora")),
        config.get("rank_pattern") or {},
        config.get("alpha_pattern") or {},
    )


def _unsupported(config: Mapping[str, Any]) -> list[str]:
    reasons = [
        f"{name}={value!r} is not supported"
        for name, value in config.items()
        if value and name not in _APPLIED | _CHECKED | _INERT
    ]
    if config.get("bias") not in (None, "none"):
        reasons.append(f"bias={config['bias']!r} is not supported")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        reasons.append(f"task_type is {config['task_type']!r}, not 'CAUSAL_LM'")
    if (start := config.get("init_lora_weights")) not in _KEEP_BASE_WEIGHTS:
        reasons.append(
            f"init_lora_weights={start!r} may have changed the base weights: convert the adapter "
            "with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...)"
        )
    return reasons


def _malformed(config: Mapping[str, Any]) -> list[str]:
    errors = []

    def note(check: Any, name: str, value: object, *bounds: int) -> None:
        try:
            check(name, value, *bounds)
        except ValueError as error:
            errors.append(f"{name} is missing from the config" if value is None else str(error))

    note(check_integer, "r", config.get("r"), 1, MAX_RANK)
    note(check_number, "lora_alpha", config.get("lora_alpha"))
    if config.get("use_rslora") is not None:
        note(check_flag, "use_rslora", config["use_rslora"])
    for name, check, bounds in (
        ("rank_pattern", check_integer, (1, MAX_RANK)),
        ("alpha_pattern", check_number, ()),
    ):
        patterns = config.get(name) or {}
        if not isinstance(patterns, dict):
            errors.append(f"{name} must map patterns to numbers, not {patterns!r}")
            continue
        for pattern, value in patterns.items():
            note(check, f"{name}[{pattern!r}]", value, *bounds)
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                errors.append(f"{name} holds the invalid pattern {pattern!r}: {error}")
    return errors
