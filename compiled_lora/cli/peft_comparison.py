"""Answers "is my adapter really applied?", by setting our numbers against PEFT's."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Final, NamedTuple, cast

import safetensors.torch
import torch
from torch import Tensor, nn

from ..adapters.adapter import Task
from ..adapters.loader import AdapterLoader, LoadedAdapter
from ..adapters.peft import files
from ..adapters.peft.keys import CLASSIFIERS, parse_key
from ..api.config import EngineConfig
from ..api.lora_request import LoRARequest
from ..api.sampling_params import SamplingParams
from ..errors import AdapterError
from ..kv_cache.spec import KVScales
from ..llm import LLM
from ..model.binding import quantized_weight_of
from ..model.decoder import Decoder
from ..model.hf.build import load_reference_model
from ..model.hf.causal_lm import PreTrainedModel
from ..model.hf.simulation import simulate_fp8_inputs, simulate_fp8_kv_cache
from ..model.names import ModuleNames
from ..model.quantized_ops import multiplies_in_fp8
from ..model.tower_loader import reference_with_tower
from ..utils.imports import needing_extra
from ..utils.plural import counted
from .peft_spelling import respell
from .sample_prompt import SamplePrompt, sample_prompt
from .trained_base import base_mismatch

TOLERANCE: Final = 2e-3
"""The most that a log-probability may differ from PEFT's in float32."""
_SMALLEST_EFFECT = 1e-4
_NUM_TOP = 20
_QUANTITIES = {
    "generate": "a log-probability",
    "classify": "a label's logit",
    "embed": "an element of an embedding",
}


class Verdict(NamedTuple):
    """How an adapter compares. Each distance is the largest difference in one `quantity`."""

    quantity: str
    holds: list[str]
    destinations: dict[str, str]
    """Where each tensor went."""
    from_peft: float
    allowed: float
    from_base: float
    bound: str | None
    """The run whose own distance, doubled, is `allowed`; None if that is TOLERANCE."""
    base_mismatch: str | None
    """What to do, if the adapter was trained on a 4-bit base other than this one."""
    needs_image: bool = False
    """Whether it changes the vision tower, which the prompt has not passed through."""

    @property
    def matches(self) -> bool:
        return self.from_peft <= self.allowed

    @property
    def has_effect(self) -> bool:
        return self.from_base > max(self.from_peft, _SMALLEST_EFFECT)

    @property
    def is_lost_in_rounding(self) -> bool:
        """Whether it has an effect in PEFT, but no larger than the engine's error."""
        return _SMALLEST_EFFECT < self.from_base <= self.from_peft


class Rounding(NamedTuple):
    """What a run rounds, besides the weights."""

    dtype: torch.dtype = torch.float32
    fp8_inputs: tuple[str, ...] = ()
    """The weights whose inputs are rounded to FP8."""
    kv_scales: Mapping[str, KVScales] = {}
    """For an FP8 KV cache: every attention module's."""

    @classmethod
    def of(cls, decoder: Decoder) -> "Rounding":
        weights = {n: quantized_weight_of(p) for n, p in decoder.model.named_parameters()}
        fp8_inputs = tuple(
            name
            for name, weight in weights.items()
            if weight and multiplies_in_fp8(weight, decoder.dtype, decoder.device)
        )
        kv_scales = {
            name: KVScales(*cache.kv_scales.tolist())
            for name, cache in decoder.kv_cache.items()
            if cache.kv_scales is not None
        }
        return cls(decoder.dtype, fp8_inputs, kv_scales)

    def simulate_fp8(self, model: PreTrainedModel) -> None:
        """Have transformers' text model round to FP8 wherever the run does."""
        simulate_fp8_inputs(model, self.fp8_inputs)
        simulate_fp8_kv_cache(model, self.kv_scales)

    def describe(self) -> str:
        parts = {"activations": self.fp8_inputs, "KV cache": self.kv_scales}
        in_fp8 = " and ".join(part for part, is_rounded in parts.items() if is_rounded)
        run = f"PEFT in {str(self.dtype).removeprefix('torch.')}"
        return f"{run}, with its {in_fp8} rounded to FP8" if in_fp8 else run


class _Scores(NamedTuple):
    """Our numbers at each position of a prompt."""

    positions: Tensor
    columns: Tensor
    """The likeliest tokens, or else every label or every element of an embedding."""
    values: Tensor


def verify(
    model: str,
    settings: Mapping[str, object],
    lora: LoRARequest,
    text: str | None,
    image: bytes | None = None,
) -> Verdict:
    """Score one prompt with the engine and then, once that has closed, with PEFT.

    On a quantised base, PEFT has the dequantised weights.
    """
    with needing_extra("verify"):
        import peft  # noqa: F401 (missed now, not after the engine has run)
    config = EngineConfig.from_arguments(model, settings)
    with LLM(model, **settings) as llm:
        core = llm.llm_engine.core
        device = core.executor.targets.device
        rounding = Rounding.of(core.executor.runner.decoder)
        names = core.executor.targets.names
        loaded = AdapterLoader(core.executor.targets, core.limits.pool.size).load(lora)
        prompt = sample_prompt(core.input_processor, loaded, text, image)
        task = loaded.adapter.task
        ours = _score(llm, prompt, lora) if task == "generate" else _pool(llm, prompt, lora, task)

    def reference(rounding: Rounding) -> tuple[Tensor, Tensor]:
        """The base model's scores and PEFT's. A token that the base lacks has none."""
        base = load_reference_model(config, device, rounding.dtype)
        rounding.simulate_fp8(base)
        if prompt.image:
            base = reference_with_tower(config, base)
        size = base.config.get_text_config().vocab_size
        run = _logprobs if task == "generate" else _hidden_states
        plain = run(base, prompt.for_reference(base, size))
        if loaded.adapter.vocab_size not in (None, size):
            base.resize_token_embeddings(loaded.adapter.vocab_size, mean_resizing=False)
        classifier = _add_classifier(base, loaded, plain) if task == "classify" else None
        inputs = prompt.for_reference(base, loaded.adapter.vocab_size or size)
        adapted = run(_with_peft(base, loaded, names, has_tower=bool(prompt.image)), inputs)
        if classifier:  # the base model is given it too, since it has none
            with torch.no_grad():
                plain, adapted = map(base.get_submodule(classifier), (plain, adapted))
        return (
            plain.float().cpu()[ours.positions, ours.columns.clamp(max=plain.shape[1] - 1)],
            adapted.float().cpu()[ours.positions, ours.columns],
        )

    base, exact = reference(Rounding())
    allowed = TOLERANCE
    if rounding != Rounding():
        _, rounded = reference(rounding)
        allowed = max(2 * _distance(rounded, exact), allowed)
    trained_on = loaded.source.read_config().get("base_model_name_or_path")
    return Verdict(
        quantity=_QUANTITIES[task],
        holds=_describe(loaded),
        destinations=loaded.destinations,
        from_peft=_distance(ours.values, exact),
        allowed=allowed,
        from_base=_distance(exact, base),
        bound=rounding.describe() if allowed > TOLERANCE else None,
        base_mismatch=base_mismatch(trained_on, config),
        needs_image=loaded.adapter.changes_tower and image is None,
    )


def _with_peft(
    base: nn.Module, loaded: LoadedAdapter, names: ModuleNames, *, has_tower: bool
) -> nn.Module:
    """The model with an adapter that PEFT has applied."""
    import peft

    config, tensors = respell(loaded, names, base, has_tower=has_tower)
    if not tensors:
        return base
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, files.CONFIG).write_text(json.dumps(config))
        safetensors.torch.save_file(tensors, Path(folder, files.WEIGHTS[0]))
        try:
            return peft.PeftModel.from_pretrained(base, folder)
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise AdapterError(
                f"it loads here, but PEFT cannot load it to compare: {error}"
            ) from error


def _add_classifier(base: nn.Module, loaded: LoadedAdapter, hidden_states: Tensor) -> str:
    """Give the model a linear for PEFT to load the adapter's classifier into. Returns its name."""
    modules = {parse_key(key).module for key in loaded.destinations}
    name = next(name for name in CLASSIFIERS if name in modules)
    has_bias = loaded.adapter.layout.classifier_bias is not None
    linear = nn.Linear(hidden_states.shape[1], loaded.adapter.num_labels, has_bias)
    base.add_module(name, linear.to(hidden_states))
    return name


def _score(llm: LLM, prompt: SamplePrompt, lora: LoRARequest) -> _Scores:
    params = SamplingParams(
        temperature=0, max_tokens=1, prompt_logprobs=_NUM_TOP, logprobs=_NUM_TOP
    )
    (output,) = llm.generate(prompt.for_engine(), params, lora_request=lora, use_tqdm=False)
    positions = [*(output.prompt_logprobs or [])[1:], *(output.outputs[0].logprobs or [])]
    rows = [
        (index, token_id, entry.logprob)
        for index, position in enumerate(positions)
        for token_id, entry in (position or {}).items()
    ]
    return _Scores(*map(torch.tensor, zip(*rows, strict=True)))


def _pool(llm: LLM, prompt: SamplePrompt, lora: LoRARequest, task: Task) -> _Scores:
    """Classify or embed each start of the prompt that has all of its image."""
    positions = range(len(prompt.token_ids))[-len(prompt.text_ids) :]
    starts = [prompt.for_engine(position + 1) for position in positions]
    if task == "classify":
        classified = llm.classify(starts, lora_request=lora, use_tqdm=False)
        values = torch.tensor([each.outputs.logits for each in classified])
    else:
        embedded = llm.embed(starts, lora_request=lora, normalize=False, use_tqdm=False)
        values = torch.tensor([each.outputs.embedding for each in embedded])
    return _Scores(torch.tensor(positions)[:, None], torch.arange(values.shape[1]), values)


@torch.no_grad()
def _hidden_states(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    """What the head would be given."""
    batches: list[Tensor] = []
    body = cast(PreTrainedModel, model).get_decoder()
    with body.register_forward_hook(lambda _, __, output: batches.append(output[0])):
        model(**inputs)
    batch, *_ = batches
    return batch[0]


@torch.no_grad()
def _logprobs(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    logits: Tensor = model(**inputs).logits
    return logits[0].float().log_softmax(-1).cpu()


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().max())


def _describe(loaded: LoadedAdapter) -> list[str]:
    adapter = loaded.adapter
    adapted = counted(len(adapter.adapted), "weight")
    replaced = counted(len(adapter.replaced), "weight")
    facts = {
        f"{adapter.exclusive_kind or 'LoRA'} on {adapted}": adapter.adapted,
        f"{replaced} replaced, in whole or in part": adapter.replaced,
        f"a classifier of {counted(adapter.num_labels, 'label')}": adapter.num_labels,
        f"a vocabulary of {adapter.vocab_size} tokens": adapter.vocab_size,
        f"the invocation {list(adapter.invocation_tokens)}": adapter.invocation_tokens,
        f"{loaded.values.nbytes / 2**20:.2f} MiB on the device": True,
    }
    return [fact for fact, holds in facts.items() if holds]
