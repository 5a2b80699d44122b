"""The meaning of `adapter_config.json`."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from ..errors import check_flag, check_integer, check_number, check_text
from ..ops.layout import MAX_RANK

_MATCH_SECONDS = 1
_MERGE = "merge it into the model with PEFT's merge_and_unload(), and serve that"
# These describe training, or say which modules have tensors, which the tensors' names say too.
_INERT = {
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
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


class SlowPatternError(Exception):
    """A pattern that would take too long to match."""


@dataclass(frozen=True)
class Settings:
    rank: int
    alpha: float
    rslora: bool
    dora: bool
    lora_bias: bool
    tie_weights: bool
    rank_pattern: Sequence[tuple[Any, float]]
    alpha_pattern: Sequence[tuple[Any, float]]
    saved_modules: list[str]
    target_parameters: list[str]
    token_indices: list[int] | dict[str, list[int]]
    invocation: tuple[int, ...]

    def rank_of(self, module: str) -> int:
        return int(_lookup(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _lookup(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def token_indices_of(self, weight: str, is_embedding: bool) -> list[int]:
        if isinstance(self.token_indices, list):
            return self.token_indices if is_embedding else []
        found = (ids for key, ids in self.token_indices.items() if weight.endswith(f"{key}.weight"))
        return next(found, [])


def _compile(pattern: str) -> Any:
    """PEFT's rule: a pattern matches whole trailing parts of a name."""
    return regex.compile(rf"(.*\.)?({pattern})$")


def _lookup(patterns: Sequence[tuple[Any, float]], module: str, default: float) -> float:
    try:
        matches = (value for key, value in patterns if key.match(module, timeout=_MATCH_SECONDS))
        return next(matches, default)
    except TimeoutError:
        raise SlowPatternError(f"a rank or alpha pattern takes too long on {module}") from None


def parse(config: Mapping[str, Any], reasons: list[str]) -> Settings | None:
    """Append each objection to `reasons`. None if the tensors cannot even be interpreted."""
    if "lora_parameters" in config or "fine_tune_type" in config:
        reasons.append(
            "it is in MLX's format: transpose lora_a and lora_b into PEFT's lora_A and lora_B, "
            "and set lora_alpha to scale times rank"
        )
        return None
    if (kind := config.get("peft_type")) not in (None, "LORA"):
        reasons.append(f"peft_type is {_short(kind)}, and only 'LORA' is supported: {_MERGE}")
        return None
    reasons += _unsupported(config)
    if errors := _malformed(config):
        reasons += errors
        return None
    rank_pattern, alpha_pattern = (
        [(_compile(key), value) for key, value in (config.get(name) or {}).items()]
        for name in ("rank_pattern", "alpha_pattern")
    )
    return Settings(
        rank=config["r"],
        alpha=config["lora_alpha"],
        rslora=bool(config.get("use_rslora")),
        dora=bool(config.get("use_dora")),
        lora_bias=bool(config.get("lora_bias")),
        tie_weights=bool(config.get("ensure_weight_tying")),
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        saved_modules=config.get("modules_to_save") or [],
        target_parameters=config.get("target_parameters") or [],
        token_indices=config.get("trainable_token_indices") or [],
        invocation=tuple(config.get("alora_invocation_tokens") or ()),
    )


def _short(value: object) -> str:
    return reprlib.repr(value)


def _unsupported(config: Mapping[str, Any]) -> list[str]:
    reasons = [
        f"{name}={_short(value)} is not supported: if it does not change the model, remove it "
        f"from the config; otherwise {_MERGE}"
        for name, value in config.items()
        if value and name not in _APPLIED | _INERT
    ]
    if config.get("bias") not in (None, "none", "all", "lora_only"):
        reasons.append(f"bias is {_short(config['bias'])}, not 'none', 'all' or 'lora_only'")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        reasons.append(f"task_type is {_short(config['task_type'])}, not 'CAUSAL_LM'")
    if config.get("use_dora") and config.get("lora_bias"):
        reasons.append("use_dora and lora_bias are both set, which PEFT refuses too")
    if (start := config.get("init_lora_weights")) not in _KEEP_BASE_WEIGHTS:
        reasons.append(
            f"init_lora_weights={_short(start)} may have changed the base weights: convert it "
            "with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...)"
        )
    return reasons


def _check_list(name: str, value: object, check_item: Callable[[str, object], None]) -> None:
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, not {_short(value)}")
    for item in value:
        check_item(f"each of {name}", item)


def _check_names(name: str, value: object) -> None:
    _check_list(name, value, check_text)


def _check_tokens(name: str, value: object) -> None:
    is_by_module = isinstance(value, dict) and name == "trainable_token_indices"
    for tokens in value.values() if is_by_module else [value]:  # type: ignore[attr-defined]
        _check_list(name, tokens, lambda what, token: check_integer(what, token, 0, 2**31 - 1))


def _check_rank(name: str, value: object) -> None:
    check_integer(name, value, 1, MAX_RANK)


def _check_patterns(name: str, value: object) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must map patterns to numbers, not {_short(value)}")
    for pattern, number in value.items():
        (_check_rank if name == "rank_pattern" else check_number)(f"{name}[{pattern!r}]", number)
        try:
            _compile(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{name} holds the invalid pattern {pattern!r}: {error}") from None


_REQUIRED = {"r": _check_rank, "lora_alpha": check_number}
_OPTIONAL = {
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"), check_flag),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), _check_patterns),
    **dict.fromkeys(("modules_to_save", "target_parameters"), _check_names),
    **dict.fromkeys(("trainable_token_indices", "alora_invocation_tokens"), _check_tokens),
}
_APPLIED = {*_REQUIRED, *_OPTIONAL, "peft_type", "bias", "init_lora_weights", "task_type"}


def _malformed(config: Mapping[str, Any]) -> list[str]:
    errors = [
        f"{name} is missing from the config" for name in _REQUIRED if config.get(name) is None
    ]
    for name, check in (_REQUIRED | _OPTIONAL).items():
        try:
            if config.get(name) is not None:
                check(name, config[name])
        except ValueError as error:
            errors.append(str(error))
    return errors
