"""Answers "is my adapter really applied?", by setting our numbers against PEFT's."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any, Final, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from .adapters import files
from .adapters.keys import plain_key
from .adapters.reading import Reading, read_adapter
from .config import EngineConfig
from .errors import needing_extra
from .llm import LLM
from .model import load
from .request import LoRARequest, SamplingParams

TOLERANCE: Final = 2e-3
"""The most that a log-probability may differ from PEFT's in float32."""
_TOP = 20
_TEXT = "The quick brown fox jumps over the lazy dog. What is the capital of France, and why?"


class Verdict(NamedTuple):
    holds: list[str]
    placed: dict[str, str]
    """Where each tensor went."""
    from_peft: float
    allowed: float
    from_base: float
    """Distances are the largest difference in a log-probability."""

    @property
    def matches(self) -> bool:
        return self.from_peft <= self.allowed

    @property
    def has_effect(self) -> bool:
        return self.from_base > max(self.from_peft, 1e-4)


def verify(model: str, settings: dict[str, Any], lora: LoRARequest, text: str | None) -> Verdict:
    with needing_extra("verify"):
        import peft  # noqa: F401 (missed now, not after the engine has run)
    config = EngineConfig.from_arguments(model, settings)
    with LLM(model, **settings) as llm:
        runner = llm.llm_engine._runner
        device, dtype = runner.decoder.device, runner.decoder.dtype
        reading = read_adapter(lora, llm.llm_engine._executor.targets, runner.limits.pool_size)
        del runner
        tokens = _prompt(llm, reading, text)
        cells, ours = _scores(llm, tokens, lora)

    def oracle(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The base model's scores and PEFT's. A token that the base lacks has none."""
        base = load.load_reference(config, device, dtype)
        size, own = base.config.get_text_config().vocab_size, reading.adapter.vocab_size
        plain = _table(base, [min(token, size - 1) for token in tokens])
        if own not in (None, size):
            base.resize_token_embeddings(own, mean_resizing=False)
        adapted = _table(_with_peft(base, reading), tokens)
        return plain[cells[0], cells[1].clamp(max=size - 1)], adapted[cells[0], cells[1]]

    (base, exact), allowed = oracle(torch.float32), TOLERANCE
    if dtype != torch.float32:
        allowed = max(2 * _distance(oracle(dtype)[1], exact), allowed)
    return Verdict(
        _describe(reading), reading.placed, _distance(ours, exact), allowed, _distance(exact, base)
    )


def _with_peft(base: Any, reading: Reading) -> Any:
    """PEFT gets the adapter with its own spelling of keys, since it passes over any other."""
    import peft

    config, tensors = files.read_config(reading.folder), files.read_tensors(reading.folder)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | {
        name: value for name, value in config.items() if value is not None
    }
    if isinstance(modules := config.get("target_modules"), str | None) or any(
        "." in m for m in modules
    ):
        names = (re.fullmatch(r"(.+)\.lora_(embedding_)?A.*", plain_key(key)) for key in tensors)
        found = [name[1] for name in names if name]
        if not config.get("target_parameters") and not any("experts." in name for name in found):
            config["target_modules"] = found
    tensors = {f"base_model.model.{plain_key(key)}": t.clone() for key, t in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, files.CONFIG).write_text(json.dumps(config))
        safetensors.torch.save_file(tensors, Path(folder, files.WEIGHTS[0]))
        try:
            return peft.PeftModel.from_pretrained(base, folder)
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise ValueError(
                f"it loads here, but PEFT cannot load it to compare: {error}"
            ) from error


def _prompt(llm: LLM, reading: Reading, text: str | None) -> list[int]:
    """With the tokens without which some kinds of adapter would show no effect."""
    intake, adapter = llm.llm_engine._intake, reading.adapter
    if intake.tokenizer is None and text is None:
        tokens = [(7 + 37 * i) % intake.vocab_size for i in range(24)]
    else:
        tokens = intake.prompt(text or _TEXT)[1]
    ids = adapter.layout.blocks.get("embedding.ids")
    own = [] if ids is None else ids.view(reading.values)[-4:].tolist()
    tokens = [min(token, (adapter.vocab_size or intake.vocab_size) - 1) for token in tokens]
    return [*tokens[:1], *own, *adapter.invocation, *tokens[1:]]


def _scores(llm: LLM, tokens: list[int], lora: LoRARequest) -> tuple[Tensor, Tensor]:
    """The (position, token) of the likeliest tokens at each position, and our score of each."""
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=_TOP, logprobs=_TOP)
    (output,) = llm.generate(
        {"prompt_token_ids": tokens}, params, lora_request=lora, use_tqdm=False
    )
    positions = [*(output.prompt_logprobs or [])[1:], *(output.outputs[0].logprobs or [])]
    found = {
        (p, t): e.logprob for p, entries in enumerate(positions) for t, e in (entries or {}).items()
    }
    return torch.tensor(list(found)).T, torch.tensor(list(found.values()))


@torch.no_grad()
def _table(model: Any, tokens: list[int]) -> Tensor:
    logits: Tensor = model(input_ids=torch.tensor([tokens], device=model.device)).logits
    return logits[0].float().log_softmax(-1).cpu()


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().max())


def _describe(reading: Reading) -> list[str]:
    adapter = reading.adapter
    facts = {
        f"{adapter.solitary or 'LoRA'} on {len(adapter.adapted)} weights": adapter.adapted,
        f"{len(adapter.replaced)} weights replaced, in whole or in part": adapter.replaced,
        f"a vocabulary of {adapter.vocab_size} tokens": adapter.vocab_size,
        f"the invocation {list(adapter.invocation)}": adapter.invocation,
        f"{reading.values.nbytes / 2**20:.2f} MiB on the device": True,
    }
    return [fact for fact, holds in facts.items() if holds]
