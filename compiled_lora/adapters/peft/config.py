"""The meaning of `adapter_config.json`."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import regex

from ...errors import AdapterError
from ...ops.layout import MAX_RANK
from ...utils.checks import Checker
from .files import AdapterConfigJson

_check = Checker(AdapterError)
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


class _Override(NamedTuple):
    """An entry of `rank_pattern` or `alpha_pattern`."""

    pattern: "regex.Pattern[str]"
    value: float


@dataclass(frozen=True)
class PeftConfig:
    """The fields of PEFT's `LoraConfig` that change what an adapter computes, checked."""

    rank: int
    alpha: float
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    ensure_weight_tying: bool
    rank_pattern: Sequence[_Override]
    alpha_pattern: Sequence[_Override]
    modules_to_save: list[str]
    target_parameters: list[str]
    trainable_token_indices: list[int] | dict[str, list[int]]
    invocation_tokens: tuple[int, ...]

    @property
    def exclusive_kind(self) -> Literal["DoRA", "activated LoRA"] | None:
        """The adapter's kind, if that kind cannot be mixed with others."""
        if self.use_dora:
            return "DoRA"
        return "activated LoRA" if self.invocation_tokens else None

    def rank_of(self, module: str) -> int:
        return int(_look_up(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _look_up(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def trained_tokens_of(self, parameter: str, *, is_embedding: bool) -> list[int]:
        """The tokens whose rows of this table were trained. A plain list is the embedding's."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices if is_embedding else []
        found = (ids for module, ids in indices.items() if parameter.endswith(f"{module}.weight"))
        return next(found, [])


def _compile(pattern: str) -> "regex.Pattern[str]":
    """By PEFT's rule, a pattern matches whole trailing parts of a name."""
    return regex.compile(rf"(.*\.)?({pattern})$")


def _look_up(overrides: Sequence[_Override], module: str, default: float) -> float:
    try:
        matching = (o.value for o in overrides if o.pattern.match(module, timeout=_MATCH_SECONDS))
        return next(matching, default)
    except TimeoutError:
        raise SlowPatternError(f"a rank or alpha pattern takes too long on {module}") from None


def parse_config(config: AdapterConfigJson, reasons: list[str]) -> PeftConfig | None:
    """Check a config, and append each objection to `reasons`.

    Returns None if the tensors cannot even be interpreted, to look for more.
    """
    if "lora_parameters" in config or "fine_tune_type" in config:
        reasons.append(
            "it is in MLX's format: transpose lora_a and lora_b into PEFT's lora_A and lora_B, "
            "and set lora_alpha to scale times rank"
        )
        return None
    if (kind := config.get("peft_type")) not in (None, "LORA"):
        reasons.append(f"peft_type is {reprlib.repr(kind)}, and only 'LORA' is supported: {_MERGE}")
        return None
    reasons += _unsupported(config)
    if errors := _malformed(config):
        reasons += errors
        return None
    rank_pattern, alpha_pattern = (
        [_Override(_compile(key), value) for key, value in (config.get(name) or {}).items()]
        for name in ("rank_pattern", "alpha_pattern")
    )
    return PeftConfig(
        rank=config["r"],
        alpha=config["lora_alpha"],
        use_rslora=bool(config.get("use_rslora")),
        use_dora=bool(config.get("use_dora")),
        lora_bias=bool(config.get("lora_bias")),
        ensure_weight_tying=bool(config.get("ensure_weight_tying")),
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        modules_to_save=config.get("modules_to_save") or [],
        target_parameters=config.get("target_parameters") or [],
        trainable_token_indices=config.get("trainable_token_indices") or [],
        invocation_tokens=tuple(config.get("alora_invocation_tokens") or ()),
    )


def _unsupported(config: AdapterConfigJson) -> list[str]:
    reasons = [
        f"{name}={reprlib.repr(value)} is not supported: if it does not change the model, "
        f"remove it from the config; otherwise {_MERGE}"
        for name, value in config.items()
        if value and name not in _APPLIED | _INERT
    ]
    if config.get("bias") not in (None, "none", "all", "lora_only"):
        reasons.append(f"bias is {reprlib.repr(config['bias'])}, not 'none', 'all' or 'lora_only'")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        reasons.append(f"task_type is {reprlib.repr(config['task_type'])}, not 'CAUSAL_LM'")
    if config.get("use_dora") and config.get("lora_bias"):
        reasons.append("use_dora and lora_bias are both set, which PEFT refuses too")
    if (start := config.get("init_lora_weights")) not in _KEEP_BASE_WEIGHTS:
        reasons.append(
            f"init_lora_weights={reprlib.repr(start)} may have changed the base weights: "
            "convert it with PEFT's "
            "save_pretrained(..., path_initial_model_for_weight_conversion=...)"
        )
    return reasons


def _check_list(name: str, value: object, check_item: Callable[[str, object], None]) -> None:
    if not isinstance(value, list):
        raise AdapterError(f"{name} must be a list, not {reprlib.repr(value)}")
    for item in value:
        check_item(f"each of {name}", item)


def _check_names(name: str, value: object) -> None:
    _check_list(name, value, _check.text)


def _check_tokens(name: str, value: object) -> None:
    is_by_module = name == "trainable_token_indices"
    for tokens in value.values() if is_by_module and isinstance(value, dict) else [value]:
        _check_list(name, tokens, lambda what, token: _check.integer(what, token, 0, 2**31 - 1))


def _check_rank(name: str, value: object) -> None:
    _check.integer(name, value, 1, MAX_RANK)


def _check_patterns(name: str, value: object) -> None:
    if not isinstance(value, dict):
        raise AdapterError(f"{name} must map patterns to numbers, not {reprlib.repr(value)}")
    for pattern, number in value.items():
        check_value = _check_rank if name == "rank_pattern" else _check.number
        check_value(f"{name}[{pattern!r}]", number)
        try:
            _compile(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            raise AdapterError(f"{name} holds the invalid pattern {pattern!r}: {error}") from None


_REQUIRED: dict[str, Callable[[str, object], None]] = {
    "r": _check_rank,
    "lora_alpha": _check.number,
}
_OPTIONAL: dict[str, Callable[[str, object], None]] = {
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"), _check.flag),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), _check_patterns),
    **dict.fromkeys(("modules_to_save", "target_parameters"), _check_names),
    **dict.fromkeys(("trainable_token_indices", "alora_invocation_tokens"), _check_tokens),
}
_APPLIED = {*_REQUIRED, *_OPTIONAL, "peft_type", "bias", "init_lora_weights", "task_type"}


def _malformed(config: AdapterConfigJson) -> list[str]:
    errors = [
        f"{name} is missing from the config" for name in _REQUIRED if config.get(name) is None
    ]
    for name, check in (_REQUIRED | _OPTIONAL).items():
        try:
            if config.get(name) is not None:
                check(name, config[name])
        except AdapterError as error:
            errors.append(str(error))
    return errors
