"""Tells a checkpoint that generates text from one that was trained for another task.

Any decoder's body fits its language model, and a tied head needs no weight of its own. So a
classifier or an embedding model would load without complaint, and generate nonsense.
"""

import contextlib
import re
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from ...api.config import EngineConfig
from ...errors import UnsupportedModelError, quote
from .checkpoint import Checkpoint
from .multimodal import whole_model_of

_GENERATING_CLASS = re.compile("CausalLM|LMHead|DoubleHeads|Generation|Text2Text|MultimodalLM")

# A task's head sits on top of the model. A tower's or a layer's own parts lie deeper.
_TOP = r"(?:(?:base_model|language_model|model|transformer)\.)*"
_TASK_HEADS = {
    "a classifier or a reward model": re.compile(
        rf"{_TOP}(scores?|classifier|(score|classification|regression|reward)_(head|layer))\."
    ),
    "a question-answering model": re.compile(rf"{_TOP}qa_outputs\."),
}
_VALUE_HEAD = re.compile(rf"{_TOP}(v|value)_head\.(?!summary\.)")
"""Not TRL's `v_head.summary`, which it saves beside a policy that generates."""


def check_task(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    model: PreTrainedModel,
    checkpoint: Checkpoint,
) -> None:
    """Refuse a checkpoint for another task, and say what gave it away."""
    if reason := _other_task(config, hf_config, model, checkpoint):
        message = f"{config.model!r} is a checkpoint for another task than generating text"
        raise UnsupportedModelError(f"{message}: {reason}", "model")


def _other_task(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    model: PreTrainedModel,
    checkpoint: Checkpoint,
) -> str | None:
    head = model.get_output_embeddings()
    head_names = (f"{name}.weight" for name, module in model.named_modules() if module is head)
    has_own_head = not checkpoint.weights.keys().isdisjoint(head_names)
    # A policy may keep the value head that it was trained with. A critic has no other head.
    heads = _TASK_HEADS if has_own_head else _TASK_HEADS | {"a value model": _VALUE_HEAD}
    for task, pattern in heads.items():
        if key := min(filter(pattern.match, checkpoint.unused), default=None):
            return f"{quote(key)} is the head of {task}"
    if has_own_head and not checkpoint.unused:
        return None  # its tensors are exactly a language model's, whatever its config says
    own_class = type(model).__name__
    classes = [str(name) for name in hf_config.architectures or ()]
    whole = whole_model_of(model)
    is_known = own_class in classes or (whole and type(whole.model).__name__ in classes)
    if classes and not is_known and not any(map(_GENERATING_CLASS.search, classes)):
        advice = f'if it does generate, set "architectures" in its config.json to ["{own_class}"]'
        return f"it was saved as {classes[0]}; {advice}"
    if checkpoint.is_body_alone and _has_pooling(config):
        return "its modules.json makes it an embedding model"
    return None


def _has_pooling(config: EngineConfig) -> bool:
    """Whether sentence-transformers pools its hidden states. Its config may not show that."""
    with contextlib.suppress(OSError):  # most models have no such file
        path = cached_file(
            config.model, "modules.json", revision=config.revision, cache_dir=config.download_dir
        )
        if path:
            return b"Pooling" in Path(path).read_bytes()
    return False
