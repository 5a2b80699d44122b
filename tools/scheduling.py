"""Measure the host's time for a step, against the queue's length and the resident adapters.

python -m tools.scheduling
"""

import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from compiled_lora import LLM, SamplingParams
from compiled_lora.scheduler.plan import StepPlan, StepResult
from tools.workloads import SETTINGS, Workspace

PROMPT = {"prompt_token_ids": [7] * 16}
WARM_UP_STEPS = 100


class Case(NamedTuple):
    """A steady load: each request that ends is replaced by one for the next adapter."""

    num_waiting: int
    num_adapters: int = 0
    num_resident: int = 2000
    """What the pool has room for."""
    max_loras: int | None = None


CASES = [
    Case(2000),
    Case(60_000),
    # Each adapter has about 30 requests waiting, so that the batches are alike.
    Case(2000, 66, max_loras=32),
    Case(60_000, 2000, max_loras=32),
    Case(2000, 66, num_resident=32),
    Case(60_000, 2000, num_resident=32),
    # Every request evicts an adapter and loads its own.
    Case(0, 800, num_resident=300),
    Case(0, 2500, num_resident=2000),
]


class _Instant(NamedTuple):
    """A step on a device that takes no time."""

    plan: StepPlan

    def wait(self) -> StepResult:
        return StepResult([7] * len(self.plan.samples))


def workspace(folder: Path) -> Workspace:
    """A model so small that thousands of its adapters load in seconds."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "vocab_size": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return Workspace("llama-8b", folder, **sizes, **counts)


@contextlib.contextmanager
def engine_without_a_device(space: Workspace, case: Case) -> Iterator[LLM]:
    settings = SETTINGS | {"device": "cpu", "compile": False, "kv_cache_memory_bytes": 2**24}
    if case.max_loras is None:
        settings |= {"max_loras": case.num_resident, "max_lora_rank": 16}
    else:
        settings |= {"max_loras": case.max_loras}
    with (
        LLM(space.model, **settings) as llm,
        mock.patch.object(llm.llm_engine.core.executor, "execute", _Instant),
    ):
        yield llm


def step_milliseconds(space: Workspace, case: Case, num_steps: int = 400) -> float:
    """The mean CPU time of a step, once the pool is full."""
    rng = random.Random(0)
    adapters = [space.adapter(index) for index in range(case.num_adapters)] or [None]
    with engine_without_a_device(space, case) as llm:
        engine = llm.llm_engine
        num_added = 0
        num_missing = case.num_waiting + SETTINGS["max_num_seqs"]
        if case.num_adapters:
            once = SamplingParams(max_tokens=1)
            llm.generate([PROMPT] * len(adapters), once, lora_request=adapters, use_tqdm=False)
        times = []
        for _ in range(WARM_UP_STEPS + num_steps):
            for index in range(num_added, num_added + num_missing):
                params = SamplingParams(temperature=0, max_tokens=rng.randint(16, 48))
                lora = adapters[index % len(adapters)]
                engine.add_request(f"r{index}", PROMPT, params, lora_request=lora)
            num_added += num_missing
            start = time.thread_time()
            advanced = engine.advance()
            times.append(time.thread_time() - start)
            num_missing = sum(request.finished for request in advanced)
    return 1000 * statistics.mean(times[WARM_UP_STEPS:])


def request_seconds(space: Workspace, n: int) -> float:
    """The CPU time of one request with `n` answers, from its checks to its output."""
    with engine_without_a_device(space, Case(0)) as llm:
        start = time.thread_time()
        llm.generate(PROMPT, SamplingParams(n=n, max_tokens=16), use_tqdm=False)
        return time.thread_time() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        space = workspace(Path(folder))
        for case in CASES:
            print(f"{case}: {step_milliseconds(space, case):.2f} ms a step", flush=True)
        for n in (2000, 20_000):
            print(f"n={n}: {request_seconds(space, n):.2f} s", flush=True)


if __name__ == "__main__":
    main()
