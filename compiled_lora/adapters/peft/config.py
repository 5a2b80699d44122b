"""The meaning of `adapter_config.json`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from ...errors import AdapterError, quote
from ...ops.layout import MAX_RANK
from ...utils.checks import Checker
from ..adapter import Task
from .files import AdapterConfigJson
from .patterns import Overrides, endings_of

MAX_NAMES: Final = 20_000
_check = Checker(AdapterError)
_MAX_FIELDS_NAMED = 20
_MERGE = "merge it into the model with PEFT's merge_and_unload(), and serve that"
# These describe training, or say which modules have tensors, which the tensors' names say too.
_INERT = {
    "astra_config",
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
    "lora_dtype",
    "lora_ga_config",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "monteclora_config",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "velora_config",
}
_INERT_PREFIX = "unsloth_"
# Any other start, such as PiSSA's, takes the first LoRA out of the base weights.
_KEEP_BASE_WEIGHTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS: dict[str, Task] = {
    "CAUSAL_LM": "generate",
    "SEQ_CLS": "classify",
    "FEATURE_EXTRACTION": "embed",
}


@dataclass(frozen=True)
class PeftConfig:
    """The fields of PEFT's `LoraConfig` that change what an adapter computes, checked.

    Its methods take all the names that PEFT may have seen a module or a parameter by.
    """

    rank: int
    alpha: float
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    ensure_weight_tying: bool
    rank_pattern: Overrides
    alpha_pattern: Overrides
    modules_to_save: tuple[str, ...]
    target_parameters: frozenset[str]
    trainable_token_indices: list[int] | dict[str, list[int]]
    invocation_tokens: tuple[int, ...]
    task: Task | None
    """None if the config does not say."""

    @property
    def exclusive_kind(self) -> Literal["DoRA", "activated LoRA"] | None:
        """The adapter's kind, if that kind cannot be mixed with others."""
        if self.use_dora:
            return "DoRA"
        return "activated LoRA" if self.invocation_tokens else None

    def rank_of(self, names: Sequence[str]) -> int:
        return int(self.rank_pattern.get(names, self.rank))

    def scale_of(self, names: Sequence[str], rank: int) -> float:
        alpha = self.alpha_pattern.get(names, self.alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, names: Sequence[str]) -> bool:
        """Whether `target_parameters` holds whole trailing parts of the parameter's name."""
        targeted = self.target_parameters
        return bool(targeted) and not targeted.isdisjoint(endings_of(names))

    def saved_module(self, names: Sequence[str]) -> str | None:
        """The module in `modules_to_save` that is this one or holds it.

        Any ending of a name counts, as it did before PEFT 0.22. What that release passes over
        has no tensors, or the model's own.
        """
        split = [name.split(".") for name in names]
        outer = (".".join(parts[: last + 1]) for parts in split for last in range(len(parts)))
        return next((module for module in outer if module.endswith(self.modules_to_save)), None)

    def trained_tokens_of(self, names: Sequence[str], *, is_embedding: bool) -> list[int]:
        """The tokens whose rows of this table were trained. A plain list is the embedding's."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices if is_embedding else []
        found = (ids for end, ids in indices.items() if any(name.endswith(end) for name in names))
        return next(found, [])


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
        reasons.append(f"peft_type is {quote(kind)}, and only 'LORA' is supported: {_MERGE}")
        return None
    reasons += _unsupported(config)
    if errors := _malformed(config):
        reasons += errors
        return None
    try:
        rank_pattern = Overrides("rank_pattern", config.get("rank_pattern") or {})
        alpha_pattern = Overrides("alpha_pattern", config.get("alpha_pattern") or {})
    except AdapterError as error:
        reasons.append(str(error))
        return None
    return PeftConfig(
        rank=config["r"],
        alpha=config["lora_alpha"],
        use_rslora=bool(config.get("use_rslora")),
        use_dora=bool(config.get("use_dora")),
        lora_bias=bool(config.get("lora_bias")),
        ensure_weight_tying=bool(config.get("ensure_weight_tying")),
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        modules_to_save=tuple(config.get("modules_to_save") or ()),
        target_parameters=frozenset(config.get("target_parameters") or ()),
        trainable_token_indices=config.get("trainable_token_indices") or [],
        invocation_tokens=tuple(config.get("alora_invocation_tokens") or ()),
        task=_TASKS.get(str(config.get("task_type"))),
    )


def _unsupported(config: AdapterConfigJson) -> list[str]:
    known = _APPLIED | _INERT
    unknown = [name for name in config if name not in known and not name.startswith(_INERT_PREFIX)]
    active = [name for name in unknown if config[name]]
    reasons = [
        f"{quote(name)[1:-1]}={quote(config[name])} is not supported: "
        f"if it does not change the model, remove it from the config; otherwise {_MERGE}"
        for name in active[:_MAX_FIELDS_NAMED]
    ]
    if config.get("bias") not in (None, "none", "all", "lora_only"):
        reasons.append(f"bias is {quote(config['bias'])}, not 'none', 'all' or 'lora_only'")
    if config.get("task_type") not in (None, *_TASKS):
        reasons.append(f"task_type is {quote(config['task_type'])}, not one of {', '.join(_TASKS)}")
    if config.get("use_dora") and config.get("lora_bias"):
        reasons.append("use_dora and lora_bias are both set, which PEFT refuses too")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _KEEP_BASE_WEIGHTS:
        reasons.append(
            f"init_lora_weights={quote(start)} may have changed the base weights: "
            "convert it with PEFT's "
            "save_pretrained(..., path_initial_model_for_weight_conversion=...)"
        )
    return reasons


def _check_list(name: str, value: object, check_item: Callable[[str, object], None]) -> None:
    if not isinstance(value, list):
        raise AdapterError(f"{name} must be a list, not {quote(value)}")
    for item in value:
        check_item(f"each of {name}", item)


def _check_names(name: str, value: object) -> None:
    _check_list(name, value, _check.text)
    if isinstance(value, list) and len(value) > MAX_NAMES:
        raise AdapterError(f"{name} has {len(value):,} names, and the limit is {MAX_NAMES:,}")


def _check_tokens(name: str, value: object) -> None:
    is_by_module = name == "trainable_token_indices"
    for tokens in value.values() if is_by_module and isinstance(value, dict) else [value]:
        _check_list(name, tokens, lambda what, token: _check.integer(what, token, 0, 2**31 - 1))


def _check_rank(name: str, value: object) -> None:
    _check.integer(name, value, 1, MAX_RANK)


def _check_patterns(name: str, value: object) -> None:
    if not isinstance(value, dict):
        raise AdapterError(f"{name} must map patterns to numbers, not {quote(value)}")
    for pattern, number in value.items():
        check_value = _check_rank if name == "rank_pattern" else _check.number
        check_value(f"{name}[{quote(pattern)}]", number)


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
