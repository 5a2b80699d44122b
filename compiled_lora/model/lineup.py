"""The models that an engine runs: its target and, for some kinds of speculation, a draft."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..config import LORA_SIZES, EngineConfig
from . import load
from .decoder import Decoder
from .shares import Whole, load_share


class Member(NamedTuple):
    config: EngineConfig
    """The engine's settings as they apply to this model."""
    model: Any
    taps: tuple[int, ...] = ()
    kind: type[Decoder] = Decoder
    whole: Whole | None = None
    """If the model is one rank's share."""

    def decoder(self) -> Decoder:
        return self.kind(self.model, lora=self.config.enable_lora, taps=self.taps)


def load_lineup(
    config: EngineConfig, model_config: Any, device: torch.device, dtype: torch.dtype, rank: int = 0
) -> list[Member]:
    """The target is first. A draft's config is checked before any weights are read.

    A draft is small, so rank 0 has all of it and the others have none.
    """
    text, speculative = model_config.get_text_config(), config.speculative_config

    def load_target(*taps: int) -> Member:
        if not config.is_parallel:
            return Member(config, load.load_model(config, model_config, device, dtype), taps)
        model, whole = load_share(config, model_config, device, dtype, rank)
        return Member(config, model, taps, whole=whole)

    if speculative is None or speculative.model is None:
        return [load_target()]
    own = _draft_settings(config, speculative.model, speculative.revision)
    if speculative.method == "eagle3":
        from . import eagle, eagle_files

        head_config = eagle_files.load_config(own, text)
        target = load_target(*head_config.tapped_layers)
        if rank:
            return [target]
        head = eagle_files.load_model(own, head_config, target.model)
        return [target, Member(own, head, kind=eagle.EagleDecoder)]
    if rank:
        return [load_target()]
    draft_config = load.load_config(own)
    _check_vocabulary(config, own, text.vocab_size, draft_config.get_text_config().vocab_size)
    return [load_target(), Member(own, load.load_model(own, draft_config, device, dtype))]


def _draft_settings(config: EngineConfig, model: str, revision: str | None) -> EngineConfig:
    dump = config.debug_dump_dir and str(Path(config.debug_dump_dir, "draft"))
    unset: dict[str, Any] = dict.fromkeys((*LORA_SIZES, "tokenizer", "speculative_config"))
    unset |= {"enable_lora": False, "tensor_parallel_size": 1}
    return dataclasses.replace(config, model=model, revision=revision, debug_dump_dir=dump, **unset)


def _check_vocabulary(target: EngineConfig, draft: EngineConfig, size: int, own_size: int) -> None:
    """By tokenizers if both have one, since models pad one vocabulary to different sizes."""
    refusal = f"the draft {draft.model!r} does not fit the target"
    try:
        theirs, own = (load.load_tokenizer(config).get_vocab() for config in (target, draft))
    except ValueError:
        if own_size != size:
            raise ValueError(f"{refusal}: it has {own_size} tokens, and not {size}") from None
        return
    fewer, more = sorted((own, theirs), key=len)
    if different := [token for token, index in fewer.items() if more.get(token) != index]:
        raise ValueError(
            f"{refusal}: their tokenizers differ in {len(different)} tokens, "
            f"such as {min(different)!r}"
        )
