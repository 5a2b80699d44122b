"""The benchmark's workloads, through `LLM.generate`. docs/performance.md describes them."""

import itertools
import json
import random
import statistics
import time
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import Tensor

from compiled_lora import LLM, LoRARequest, SamplingParams
from compiled_lora.ops.layout import Routes
from compiled_lora.speculation.ngram import NgramProposer
from tools.shapes import SHAPES, linears

SETTINGS: dict[str, Any] = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "max_model_len": 2048,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "max_loras": 32,
}
MIXED_RANKS = (8, 8, 16, 16, 16, 32, 32, 64)

Sampling: TypeAlias = Mapping[str, Any]
"""Fields of `SamplingParams`."""
GREEDY: Sampling = {"temperature": 0}
NUCLEUS: Sampling = {"temperature": 0.7, "top_p": 0.9}
CHAT: Sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
"""Qwen2.5's own settings."""
ROLLOUT: Sampling = {"temperature": 1.0, "n": 8, "logprobs": 0}


class Job(NamedTuple):
    """One request of a workload."""

    prompt: list[int]
    max_tokens: int
    adapter: LoRARequest | None

    @property
    def adapter_name(self) -> str:
        """For a workload in which every request has an adapter."""
        assert self.adapter is not None
        return self.adapter.lora_name


class Workspace:
    """A model's config and random adapters for it, written to a folder as they are needed."""

    def __init__(self, shape: str, folder: Path, **overrides: object) -> None:
        self.config, self.folder = SHAPES[shape] | overrides, folder
        self.model = folder / "model"
        self.model.mkdir(parents=True, exist_ok=True)
        (self.model / "config.json").write_text(json.dumps(self.config))
        self._unused_indices = itertools.count(1000)

    def adapter(self, index: int, rank: int = 16) -> LoRARequest:
        """Adapters of a rank share weights but not alpha, so each has its own place in the pool."""
        folder = self.folder / f"rank{rank}-{index}"
        if not folder.exists():
            folder.mkdir()
            (folder / "adapter_model.safetensors").symlink_to(self._weights(rank))
            config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank * (1 + index / 256)}
            config["target_modules"] = "all-linear"
            (folder / "adapter_config.json").write_text(json.dumps(config))
        return LoRARequest(folder.name, rank * 10_000 + index, folder)

    def new_adapter(self) -> LoRARequest:
        """An adapter that no workload has used."""
        return self.adapter(next(self._unused_indices))

    def _weights(self, rank: int) -> Path:
        path = self.folder / f"rank{rank}.safetensors"
        if not path.exists():
            generator, tensors = torch.Generator().manual_seed(rank), {}
            for layer in range(self.config["num_hidden_layers"]):
                for name, (inputs, outputs) in linears(self.config, layer).items():
                    for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                        key = f"base_model.model.model.layers.{layer}.{name}.lora_{part}.weight"
                        tensors[key] = (torch.randn(shape, generator=generator) / 100).bfloat16()
            save_file(tensors, path)
        return path


def seconds(llm: LLM, jobs: Sequence[Job], repeats: int = 1, sampling: Sampling = GREEDY) -> float:
    """The median time from submitting all the jobs to the last one's end."""
    prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
    params = [
        SamplingParams(**sampling, max_tokens=job.max_tokens, ignore_eos=True, detokenize=False)
        for job in jobs
    ]
    adapters, times = [job.adapter for job in jobs], []
    for _ in range(repeats):
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        times.append(time.perf_counter() - start)
        lengths = [[len(answer.token_ids) for answer in output.outputs] for output in outputs]
        assert lengths == [[each.max_tokens] * each.n for each in params]
    return statistics.median(times)


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(100, 30_000) for _ in range(length)]


def batch(size: int, prompt: int, max_tokens: int, adapters: Sequence[LoRARequest]) -> list[Job]:
    rng = random.Random(size)
    return [
        Job(
            random_prompt(rng, prompt),
            max_tokens,
            adapters[i % len(adapters)] if adapters else None,
        )
        for i in range(size)
    ]


def decode(
    llm: LLM,
    space: Workspace,
    size: int,
    adapters: int,
    ranks: Sequence[int] = (16,),
    prompt: int = 256,
    sampling: Sampling = GREEDY,
) -> float:
    """Milliseconds a step: the slope between answers of 32 and of 160 tokens."""
    loras = [space.adapter(i, ranks[i % len(ranks)]) for i in range(adapters)]
    short, long = batch(size, prompt, 32, loras), batch(size, prompt, 160, loras)
    seconds(llm, short, 1, sampling)
    extra = seconds(llm, long, 3, sampling) - seconds(llm, short, 3, sampling)
    return 1e3 * extra / (160 - 32)


def verify(llm: LLM, space: Workspace) -> float:
    """`decode` for one request whose every step has a full set of drafts, all of them wrong."""
    look_up = NgramProposer.look_up

    def wrong_drafts(proposer: NgramProposer, tokens: "array[int]", count: int) -> list[int]:
        look_up(proposer, tokens, count)
        return [1] * count

    with mock.patch.object(NgramProposer, "look_up", wrong_drafts):
        milliseconds = decode(llm, space, size=1, adapters=1)
    assert [counts.rate for counts in llm.speculation_stats.values()] == [0]
    return milliseconds


def prefill(llm: LLM, space: Workspace, adapters: int, size: int = 8, prompt: int = 1024) -> float:
    """Milliseconds to the first token of every prompt."""
    jobs = batch(size, prompt, 1, [space.adapter(i) for i in range(adapters)])
    seconds(llm, jobs)
    return 1e3 * seconds(llm, jobs, 5)


def rollouts(llm: LLM, space: Workspace, size: int = 32, max_tokens: int = 256) -> float:
    """Output tokens a second, for prompts that each get several sampled answers."""
    adapters = [space.adapter(0)]
    seconds(llm, batch(size, 128, 4, adapters), 1, ROLLOUT)
    num_tokens: int = size * ROLLOUT["n"] * max_tokens
    return num_tokens / seconds(llm, batch(size, 128, max_tokens, adapters), 1, ROLLOUT)


def first_use(llm: LLM, space: Workspace) -> float:
    """Milliseconds to the first token, with an adapter that the engine has not read yet."""
    prompt = random_prompt(random.Random(0), 64)
    unseen = [space.new_adapter() for _ in range(5)]
    return 1e3 * statistics.median(seconds(llm, [Job(prompt, 1, each)]) for each in unseen)


def distinct_results(llm: LLM, space: Workspace, num_batches: int = 200) -> float:
    """How many different answers and log-probabilities one request gets in batches of 1 to 201."""
    rng = random.Random(0)
    adapters = [
        None,
        *(space.adapter(i) for i in range(llm.llm_engine.core.limits.pool.max_loras or 4)),
    ]
    own = Job(random_prompt(rng, 100), 8, space.adapter(0))
    results = set()
    for _ in range(num_batches):
        jobs = [
            Job(random_prompt(rng, rng.randint(1, 24)), rng.randint(1, 8), rng.choice(adapters))
            for _ in range(rng.choice((0, 1, 4, 12, 30, 60, 120, 200)))
        ]
        jobs.insert(place := rng.randint(0, len(jobs)), own)
        outputs = llm.generate(
            [job.prompt for job in jobs],
            [SamplingParams(seed=0, max_tokens=job.max_tokens, logprobs=5) for job in jobs],
            lora_request=[job.adapter for job in jobs],
            use_tqdm=False,
        )
        results.add(repr(outputs[place].outputs[0].logprobs))
    return len(results)


def mixed_jobs(space: Workspace, adapters: int) -> tuple[list[Job], list[Job]]:
    """A warm-up, and 512 uneven requests with adapters drawn by Zipf's law."""
    rng, picker = random.Random(0), random.Random(1)
    weights = [1 / (i + 1) for i in range(adapters)]
    jobs = [
        Job(
            random_prompt(rng, rng.randint(64, 512)),
            rng.randint(64, 256),
            space.adapter(picker.choices(range(adapters), weights)[0]),
        )
        for _ in range(512)
    ]
    return [Job(job.prompt[:64], 4, job.adapter) for job in jobs], jobs


def mixed(llm: LLM, space: Workspace, adapters: int, sampling: Sampling = GREEDY) -> float:
    """Output tokens a second."""
    warm_up, jobs = mixed_jobs(space, adapters)
    seconds(llm, warm_up, 1, sampling)
    return sum(job.max_tokens for job in jobs) / seconds(llm, jobs, 1, sampling)


def experts_touched(llm: LLM, space: Workspace, size: int) -> float:
    """Experts that a layer uses in a decode step, on average. Counted with the graphs set aside."""
    from compiled_lora.ops.kernels import experts

    expert_linear = experts.expert_linear
    pairs = size * space.config["num_experts_per_tok"]
    counts = []

    # Not a mock, which would keep every call's activations alive.
    def counting(
        x: Tensor, weight: Tensor, bias: Tensor | None, routes: Routes, *rest: Any, **options: Any
    ) -> Tensor:
        if len(routes.order) == pairs:
            counts.append(int(routes.offsets.diff().count_nonzero()))
        return expert_linear(x, weight, bias, routes, *rest, **options)

    with (
        mock.patch.object(llm.llm_engine.core.executor.runner, "cuda_graphs", {}),
        mock.patch.object(experts, "expert_linear", counting),
    ):
        seconds(llm, batch(size, 256, 9, [space.adapter(i) for i in range(4)]))
    return statistics.mean(counts)
