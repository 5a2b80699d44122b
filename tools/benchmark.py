"""Time decode, prefill, mixed traffic and start-up on a GPU.

    python -m tools.benchmark llama-8b [--format fp8] [--rows "decode b1 a1" ...] [--json FILE]

docs/performance.md describes the rows.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compiled_lora import LLM
from tools.serving import mixed_over_http
from tools.shapes import FORMATS, SHAPES
from tools.workloads import (
    CHAT,
    MIXED_RANKS,
    NUCLEUS,
    SETTINGS,
    Workspace,
    decode,
    distinct_results,
    experts_touched,
    first_use,
    mixed,
    prefill,
    rollouts,
    verify,
)

STARTS = ("cold start s", "warm start s")
OVER_HTTP = "mixed over HTTP tok/s"
_FIRST_ANSWER = """
import json, sys
from compiled_lora import LLM, LoRARequest, SamplingParams
llm, lora = LLM(sys.argv[1], **json.loads(sys.argv[2])), LoRARequest("a", 1, sys.argv[3])
prompt, params = {"prompt_token_ids": list(range(100, 356))}, SamplingParams(max_tokens=1)
llm.generate(prompt, params, lora_request=lora, use_tqdm=False)
print({phase: round(time, 1) for phase, time in llm.compile_stats.seconds.items()}, flush=True)
"""


class Row(NamedTuple):
    """One figure: how to measure it, and the engine settings that it needs."""

    measure: Callable[[LLM, Workspace], float]
    settings: dict[str, Any] = {}  # noqa: RUF012


def _decodes(*cases: tuple[int, int]) -> dict[str, Row]:
    return {f"decode b{b} a{a}": Row(partial(decode, size=b, adapters=a)) for b, a in cases}


def _with(settings: dict[str, Any], rows: dict[str, Row]) -> dict[str, Row]:
    return {name: Row(row.measure, settings | row.settings) for name, row in rows.items()}


_FOUR_DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
DENSE = _with(
    {"max_model_len": 16896, "kv_cache_memory_bytes": 15 * 10**9},
    {
        **_decodes((1, 0), (1, 1), (8, 8), (32, 8), (32, 32), (128, 32)),
        "decode b32 a32 mixed ranks": Row(partial(decode, size=32, adapters=32, ranks=MIXED_RANKS)),
        "decode b1 a1 chat": Row(partial(decode, size=1, adapters=1, sampling=CHAT)),
        "decode b32 a8 nucleus": Row(partial(decode, size=32, adapters=8, sampling=NUCLEUS)),
        "decode b16 a8 at 4,000": Row(partial(decode, size=16, adapters=8, prompt=3904)),
        "decode b1 a1 at 8,000": Row(partial(decode, size=1, adapters=1, prompt=7904)),
        "prefill ms": Row(partial(prefill, adapters=8)),
        "prefill 16k ms": Row(partial(prefill, adapters=1, size=1, prompt=16384)),
        "mixed tok/s": Row(partial(mixed, adapters=32)),
        "mixed chat tok/s": Row(partial(mixed, adapters=32, sampling=CHAT)),
        "rollouts tok/s": Row(rollouts),
        "distinct results": Row(distinct_results),
        "first use ms": Row(first_use),
        "churn tok/s": Row(partial(mixed, adapters=256), {"max_lora_rank": 16}),
        "verify 4 drafts b1 a1": Row(verify, {"speculative_config": _FOUR_DRAFTS}),
    },
)
SPARSE = _with(
    {"max_loras": 4, "max_lora_rank": 16},
    {
        **_decodes((1, 1), (8, 4), (32, 4)),
        "prefill ms": Row(partial(prefill, adapters=4)),
        "distinct results": Row(distinct_results),
        **{f"experts touched b{b}": Row(partial(experts_touched, size=b)) for b in (8, 32)},
    },
)
HYBRID = {
    name: row._replace(settings=row.settings | {"kv_cache_memory_bytes": 22 * 10**9})
    for name, row in DENSE.items()
    if name in ("decode b1 a1", "decode b32 a8", "decode b128 a32", "prefill ms", "mixed tok/s")
}


def rows_of(space: Workspace) -> dict[str, Row]:
    if "linear_num_key_heads" in space.config:
        return HYBRID
    return SPARSE if "num_experts" in space.config else DENSE


def start_seconds(space: Workspace, **extra: Any) -> float:
    """From a new process to its first answer. torch's and Triton's own caches are empty."""
    settings = SETTINGS | next(iter(rows_of(space).values())).settings | extra
    arguments = (space.model, json.dumps(settings), space.adapter(0).lora_path)
    with tempfile.TemporaryDirectory() as empty:
        caches = [f"{name}_CACHE_DIR={empty}/{name}" for name in ("TORCHINDUCTOR", "TRITON")]
        command = ["env", *caches, sys.executable, "-c", _FIRST_ANSWER, *arguments]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            phases, seconds = process.stdout.readline(), time.perf_counter() - start
    if process.returncode:
        sys.exit("the engine did not start")
    print(phases, end="")
    return seconds


def measure(space: Workspace, names: Sequence[str], **extra: Any) -> Iterator[tuple[str, float]]:
    """Rows with the same settings share an engine."""
    rows = rows_of(space)
    for settings, group in itertools.groupby(names, lambda name: rows[name].settings):
        with LLM(space.model, **SETTINGS | settings | extra) as llm:
            yield from ((name, rows[name].measure(llm, space)) for name in group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--format", choices=FORMATS, default="bf16")
    parser.add_argument("--settings", type=json.loads, default={}, help="The engine's, as JSON.")
    parser.add_argument("--rows", nargs="+", metavar="ROW")
    parser.add_argument("--disabled-passes", nargs="+", default=())
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    results: dict[str, Any] = {"device": torch.cuda.get_device_name()}
    with tempfile.TemporaryDirectory() as folder:
        weights = FORMATS[options.format]
        space = Workspace(options.shape, Path(folder), **weights.config)
        known = [*STARTS, *rows_of(space), *[OVER_HTTP] * (rows_of(space) is DENSE)]
        if unknown := set(options.rows or ()) - set(known):
            parser.error(f"no row is named {unknown.pop()!r}; there are {known}")
        names = [name for name in rows_of(space) if name in (options.rows or known)]
        starts = STARTS if set(STARTS) & set(options.rows or known) else ()
        served = {OVER_HTTP} & set(options.rows or known)
        extra = {
            **weights.settings,
            **options.settings,
            "cache_dir": str(Path(folder, "cache")),
            "disabled_passes": options.disabled_passes,
        }
        for name, value in itertools.chain(
            ((name, start_seconds(space, **extra)) for name in starts),
            measure(space, names, **extra),
            ((name, mixed_over_http(space, SETTINGS | extra)) for name in served),
        ):
            results[name] = value
            print(f"{name:30} {value:10.2f}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
