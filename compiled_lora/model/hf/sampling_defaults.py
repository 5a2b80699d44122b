"""The sampling defaults that a model's `generation_config.json` gives, if they are asked for."""

from ...api.config import EngineConfig
from ...api.sampling_params import SamplingParams
from ...errors import ConfigError, RequestError, quote
from . import internals
from .config import loading

_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p")},
    **{f"{name}_penalty": f"{name}_penalty" for name in ("repetition", "presence", "frequency")},
    "max_new_tokens": "max_tokens",
}
"""From transformers' names to those of `SamplingParams`."""


def load_sampling_defaults(config: EngineConfig) -> dict[str, float]:
    """By the names of `SamplingParams`. Empty, unless the settings ask for some."""
    overrides = config.override_generation_config or {}
    if unknown := sorted(overrides.keys() - _FIELDS.keys()):
        message = f"override_generation_config takes {', '.join(_FIELDS)}, not {quote(unknown)}"
        raise ConfigError(message, "override_generation_config")
    given = {}
    if config.generation_config != "vllm":
        is_own = config.generation_config == "auto"
        name = config.model if is_own else config.generation_config
        with loading(f"the generation config of {name!r}"):
            revision = config.revision if is_own else None
            found = internals.load_generation_config(name, revision, config.download_dir)
        given = found.to_diff_dict()
    given |= overrides
    defaults = {ours: given[name] for name, ours in _FIELDS.items() if given.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"the generation config: {error}", "generation_config") from None
    return defaults
