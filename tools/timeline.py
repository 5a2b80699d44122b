"""Show where the device's time goes in one kind of step, kernel by kernel.

    python -m tools.timeline llama-8b --requests 32 --adapters 8 [--prompt 1024 --prefill]

Dependent kernels overlap, so each is charged the time by which it ends after all those before it.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from compiled_lora import LLM
from tools.benchmark import rows_of
from tools.shapes import SHAPES
from tools.workloads import SETTINGS, Job, Workspace, batch, seconds

_DECODE_STEPS = 8


class Launch(NamedTuple):
    """One kernel or copy on the device. Times are in microseconds."""

    start: float
    end: float
    name: str


class Total(NamedTuple):
    """The launches of one kernel with one grid."""

    launches: float = 0
    charged: float = 0
    idle: float = 0
    """The part of `charged` in which nothing ran."""


def record(work: Callable[[], object]) -> list[Launch]:
    """What the device runs for `work`, in the order in which it starts."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_bytes())["traceEvents"]
    return sorted(
        Launch(e["ts"], e["ts"] + e["dur"], f"{e['name'][:60]} {e['args'].get('grid', '')}")
        for e in events
        if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    )


def add_up(launches: Sequence[Launch]) -> dict[str, Total]:
    """Charge the whole time, from the first launch's start to the last end, to their names."""
    totals: dict[str, Total] = defaultdict(Total)
    busy_until = launches[0].start
    for start, end, name in launches:
        total = totals[name]
        totals[name] = Total(
            total.launches + 1,
            total.charged + max(end - busy_until, 0),
            total.idle + max(start - busy_until, 0),
        )
        busy_until = max(busy_until, end)
    return totals


def steps(llm: LLM, jobs: Sequence[Job], *, is_prefill: bool) -> dict[str, Total]:
    """The totals for the jobs' prompts or, as a difference between two lengths, for one decode."""

    def run(max_tokens: int) -> dict[str, Total]:
        own = [job._replace(max_tokens=max_tokens) for job in jobs]
        seconds(llm, own)
        return add_up(record(lambda: seconds(llm, own)))

    if is_prefill:
        return run(1)
    short, long = run(_DECODE_STEPS), run(2 * _DECODE_STEPS)
    return {
        name: Total(*((a - b) / _DECODE_STEPS for a, b in zip(total, short[name], strict=True)))
        for name, total in long.items()
        if total.launches > short[name].launches
    }


def table(totals: dict[str, Total]) -> Iterator[str]:
    yield f"{'µs':>10} {'launches':>9} {'µs each':>9} {'idle':>7}  kernel and grid"
    for name, (count, charged, idle) in sorted(totals.items(), key=lambda item: -item[1].charged):
        yield f"{charged:10.0f} {count:9.0f} {charged / count:9.1f} {idle / count:7.1f}  {name}"
    launches, charged, _ = map(sum, zip(*totals.values(), strict=True))
    yield f"{charged:10.0f} {launches:9.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--adapters", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=340, help="Tokens in each prompt.")
    parser.add_argument("--prefill", action="store_true", help="The prompts, not a decode step.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        space = Workspace(options.shape, Path(folder))
        adapters = [space.adapter(index) for index in range(options.adapters)]
        jobs = batch(options.requests, options.prompt, 1, adapters)
        with LLM(space.model, **SETTINGS | rows_of(space)["prefill ms"].settings) as llm:
            print(*table(steps(llm, jobs, is_prefill=options.prefill)), sep="\n")


if __name__ == "__main__":
    main()
