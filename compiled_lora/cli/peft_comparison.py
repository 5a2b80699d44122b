"""Answers "is my adapter really applied?", by setting our numbers against PEFT's."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Final, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ..adapters.loader import AdapterLoader, LoadedAdapter
from ..adapters.peft import files
from ..adapters.peft.keys import plain_key
from ..adapters.sources import AdapterSource
from ..adapters.store.packing import unpack
from ..api.config import EngineConfig
from ..api.lora_request import LoRARequest
from ..api.sampling_params import SamplingParams
from ..engine.input_processor import InputProcessor
from ..errors import AdapterError
from ..llm import LLM
from ..model.hf.build import load_reference_model
from ..utils.imports import needing_extra

TOLERANCE: Final = 2e-3
"""The most that a log-probability may differ from PEFT's in float32."""
_NUM_TOP = 20
_TEXT = "The quick brown fox jumps over the lazy dog. What is the capital of France, and why?"


class Verdict(NamedTuple):
    """How an adapter compares. Each distance is the largest difference in a log-probability."""

    holds: list[str]
    destinations: dict[str, str]
    """Where each tensor went."""
    from_peft: float
    allowed: float
    from_base: float

    @property
    def matches(self) -> bool:
        return self.from_peft <= self.allowed

    @property
    def has_effect(self) -> bool:
        return self.from_base > max(self.from_peft, 1e-4)


class _Scores(NamedTuple):
    """Our log-probabilities of the likeliest tokens at each position of a prompt."""

    positions: Tensor
    token_ids: Tensor
    logprobs: Tensor


def verify(
    model: str, settings: Mapping[str, object], lora: LoRARequest, text: str | None
) -> Verdict:
    """Score one prompt with the engine and then, once that has closed, with PEFT."""
    with needing_extra("verify"):
        import peft  # noqa: F401 (missed now, not after the engine has run)
    config = EngineConfig.from_arguments(model, settings)
    with LLM(model, **settings) as llm:
        core = llm.llm_engine.core
        device = core.executor.targets.device
        dtype = core.executor.targets.dtype
        loaded = AdapterLoader(core.executor.targets, core.limits.pool.size).load(lora)
        prompt = _prompt(core.input_processor, loaded, text)
        ours = _score(llm, prompt, lora)

    def reference(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The base model's scores and PEFT's. A token that the base lacks has none."""
        base = load_reference_model(config, device, dtype)
        size = base.config.get_text_config().vocab_size
        plain = _logprobs(base, [min(token_id, size - 1) for token_id in prompt], device)
        if loaded.adapter.vocab_size not in (None, size):
            base.resize_token_embeddings(loaded.adapter.vocab_size, mean_resizing=False)
        adapted = _logprobs(_with_peft(base, loaded.source), prompt, device)
        return (
            plain[ours.positions, ours.token_ids.clamp(max=size - 1)],
            adapted[ours.positions, ours.token_ids],
        )

    base, exact = reference(torch.float32)
    allowed = TOLERANCE
    if dtype != torch.float32:
        _, rounded = reference(dtype)
        allowed = max(2 * _distance(rounded, exact), allowed)
    return Verdict(
        holds=_describe(loaded),
        destinations=loaded.destinations,
        from_peft=_distance(ours.logprobs, exact),
        allowed=allowed,
        from_base=_distance(exact, base),
    )


def _with_peft(base: nn.Module, source: AdapterSource) -> nn.Module:
    """Apply an adapter with PEFT, in its own spelling of keys, since it passes over any other."""
    import peft

    tensors = source.read_tensors()
    given = {name: value for name, value in source.read_config().items() if value is not None}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", **given}
    modules = config.get("target_modules")
    if isinstance(modules, str | None) or any("." in module for module in modules):
        matches = (re.fullmatch(r"(.+)\.lora_(embedding_)?A.*", plain_key(key)) for key in tensors)
        adapted = [match[1] for match in matches if match]
        if not config.get("target_parameters") and not any("experts." in name for name in adapted):
            config["target_modules"] = adapted
    respelt = {f"base_model.model.{plain_key(key)}": t.clone() for key, t in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, files.CONFIG).write_text(json.dumps(config))
        safetensors.torch.save_file(respelt, Path(folder, files.WEIGHTS[0]))
        try:
            return peft.PeftModel.from_pretrained(base, folder)
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise AdapterError(
                f"it loads here, but PEFT cannot load it to compare: {error}"
            ) from error


def _prompt(processor: InputProcessor, loaded: LoadedAdapter, text: str | None) -> list[int]:
    """A prompt with the tokens without which some kinds of adapter would show no effect."""
    vocabulary = processor.vocabulary
    adapter = loaded.adapter
    if vocabulary.tokenizer is None and text is None:
        token_ids = [(7 + 37 * i) % vocabulary.size for i in range(24)]
    else:
        token_ids = processor.prompts.tokenize(text or _TEXT, vocabulary).token_ids
    first, *rest = (min(each, (adapter.vocab_size or vocabulary.size) - 1) for each in token_ids)
    packed_ids = adapter.layout.vocabulary.get("embedding_ids")
    own = [] if packed_ids is None else unpack(packed_ids, loaded.values)[-4:].tolist()
    return [first, *own, *adapter.invocation_tokens, *rest]


def _score(llm: LLM, prompt: list[int], lora: LoRARequest) -> _Scores:
    params = SamplingParams(
        temperature=0, max_tokens=1, prompt_logprobs=_NUM_TOP, logprobs=_NUM_TOP
    )
    (output,) = llm.generate(
        {"prompt_token_ids": prompt}, params, lora_request=lora, use_tqdm=False
    )
    positions = [*(output.prompt_logprobs or [])[1:], *(output.outputs[0].logprobs or [])]
    rows = [
        (index, token_id, entry.logprob)
        for index, position in enumerate(positions)
        for token_id, entry in (position or {}).items()
    ]
    return _Scores(*map(torch.tensor, zip(*rows, strict=True)))


@torch.no_grad()
def _logprobs(model: nn.Module, token_ids: list[int], device: torch.device) -> Tensor:
    logits: Tensor = model(input_ids=torch.tensor([token_ids], device=device)).logits
    return logits[0].float().log_softmax(-1).cpu()


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().max())


def _describe(loaded: LoadedAdapter) -> list[str]:
    adapter = loaded.adapter
    facts = {
        f"{adapter.exclusive_kind or 'LoRA'} on {len(adapter.adapted)} weights": adapter.adapted,
        f"{len(adapter.replaced)} weights replaced, in whole or in part": adapter.replaced,
        f"a vocabulary of {adapter.vocab_size} tokens": adapter.vocab_size,
        f"the invocation {list(adapter.invocation_tokens)}": adapter.invocation_tokens,
        f"{loaded.values.nbytes / 2**20:.2f} MiB on the device": True,
    }
    return [fact for fact, holds in facts.items() if holds]
