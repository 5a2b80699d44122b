"""Time kernel settings on this GPU and write its tables for `ops/kernels/tuning.py`.

    python -m tools.tune [--ops linear swiglu ...] [--forms dense int4 ...] [--tokens 16 32 ...]

It prints each candidate's microseconds. Tiers that are not measured keep their rows.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, get_args

import torch

from compiled_lora.ops.kernels import gpu, lora, tuning
from compiled_lora.ops.kernels.tuning import Form, LinearConfig, Op, ShrinkConfig, Tuning
from tools.candidates import gemm_candidates, shrink_candidates
from tools.problems import EXPERTS, TOP_K, Problem

_NEW_KERNEL_COST = 1.015
"""Each distinct setting is one more kernel to build at a cold start, so a near tie reuses one."""

DENSE_TIERS = (8, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 8192)
QUANTIZED_TIERS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
TIERS: dict[Op, Sequence[int]] = {
    "linear": DENSE_TIERS,
    "swiglu": DENSE_TIERS,
    "gate": (4, 8, 16, 64, 256, 1024, 8192),
    "experts": (1, 4, 16, 64, 512),
}
Shape = tuple[int, tuple[int, ...]]
"""A linear's inputs, and each slice's outputs."""
# For each width of output, linears of the kind that decoders have.
_MLPS: dict[int, list[Shape]] = {16384: [(2048, (6144, 6144))], 32768: [(4096, (14336, 14336))]}
WIDTHS: dict[Op, dict[int, list[Shape]]] = {
    "linear": {
        2048: [(2048, (2048,)), (6144, (2048,))],
        4096: [(4096, (4096,)), (14336, (4096,))],
        8192: [(4096, (4096, 1024, 1024))],
        **_MLPS,
    },
    "swiglu": _MLPS,
    "gate": {
        32: [(4096, (8,)), (2880, (32,))],
        128: [(2048, (128,)), (2880, (128,))],
        256: [(7168, (256,))],
    },
    "experts": {0: [(2048, (768, 768)), (768, (2048,))]},
}


def problems(op: Op, form: Form, tier: int, width: int) -> list[Problem]:
    """The problems whose total time decides one row of a table.

    Few tokens are requests being decoded, over few adapters or many; many are long prompts.
    A load is a number of tokens, and each adapter's number of tiles.
    """
    if op == "experts":
        tokens = tier * EXPERTS // TOP_K // (2 if tier <= 4 else 1)
        loads = [(tokens, [1] * 4)] + [(1, [1])] * 2 * (tier == 1)
    elif op == "gate":
        # Few adapters touch a router, so the step whose tiles are all elsewhere counts twice.
        loads = [(tier, [1] * 4), (tier, []), (tier, [])]
    elif tier <= 8:
        loads = [(1, [1]), (tier, [1] * tier)]
    elif tier <= 32:
        loads = [(tier, [1] * (tier // 4)), (tier, [1, 1, 1, 1, 1, 2, 2, 4] * (tier // 8))]
    else:
        loads = [(tier, [1] * (32 if tier <= 1024 else 7))]
        if tier == 256:  # a full batch of decodes often has one adapter, as in rollouts
            loads.append((tier, [1]))
    shapes = WIDTHS[op][width]
    return [Problem(op, form, n, *shape, tiles) for shape in shapes for n, tiles in loads]


def tune(op: Op, form: Form, tier: int, width: int, in_use: Set[object]) -> Tuning:
    """Time the candidates for one row of a table, and return the fastest."""
    cases = problems(op, form, tier, width)
    shrinks = shrink_candidates(op, tier)

    def fastest(
        candidates: Sequence[tuple[LinearConfig, ShrinkConfig]], adapted: bool
    ) -> list[tuple[LinearConfig, ShrinkConfig]]:
        """The candidates, the fastest first."""
        return sorted(candidates, key=lambda pair: time(adapted, *pair))

    @functools.cache
    def time(adapted: bool, gemm: LinearConfig, shrink: ShrinkConfig) -> float:
        settings = Tuning(tier, width, gemm, gemm, shrink)
        each = [case.microseconds(settings, adapted) for case in cases]
        values = (",".join(str(int(v)) for v in dataclasses.astuple(c)) for c in (gemm, shrink))
        times = "+".join(f"{microseconds:.1f}" for microseconds in each)
        print(form, op, tier, width, "adapted" if adapted else "plain", times, *values)
        return sum(each) * _NEW_KERNEL_COST ** len({gemm, shrink} - in_use)

    gemms = gemm_candidates(op, form, tier, this_gpu().is_hopper)
    time.__wrapped__(True, gemms[0], shrinks[0])  # a cool card flatters whichever comes first
    ranked = [gemm for gemm, _ in fastest([(gemm, shrinks[0]) for gemm in gemms], adapted=True)]
    (adapted, shrink), *_ = fastest(list(itertools.product(ranked[:2], shrinks)), adapted=True)
    if form != "dense":  # only a dense GEMM has the vendor library's to gain from
        return Tuning(tier, width, adapted, adapted, shrink)
    contenders = [*ranked[:3], *(gemm for gemm in gemms if not gemm.fused)]
    (plain, _), *_ = fastest([(gemm, shrinks[0]) for gemm in contenders], adapted=False)
    return Tuning(tier, width, plain, adapted, shrink)


def this_gpu() -> gpu.Gpu:
    return gpu.Gpu.of(torch.device("cuda", torch.cuda.current_device()))


class Build(NamedTuple):
    """One candidate's kernels."""

    op: Op
    form: Form
    gemm: LinearConfig
    shrink: ShrinkConfig


def build(candidate: Build) -> None:
    """Put a candidate's kernels into Triton's cache on disk."""
    op, form, gemm, shrink = candidate
    shapes: list[Shape] = [
        (8192, (256,) * slices) for slices in ([2] if op == "swiglu" else [1, 2, 3])
    ]
    if op in ("gate", "experts"):  # their kernels are built for each shape
        shapes = list(itertools.chain(*WIDTHS[op].values()))
    with gpu.building():
        for shape in shapes:
            for adapted in (True, False) if form == "dense" else (True,):
                Problem(op, form, 16, *shape, [1]).run(Tuning(0, 0, gemm, gemm, shrink), adapted)


def build_kernels(tables: Mapping[tuple[Op, Form], Sequence[int]]) -> None:
    """Build every candidate before anything is timed. Threads would wait on Triton's Python."""
    candidates = set()
    for (op, form), tiers in tables.items():
        for tier in tiers:
            gemms = gemm_candidates(op, form, tier, this_gpu().is_hopper)
            shrinks = shrink_candidates(op, tier)
            candidates |= {Build(op, form, gemm, ShrinkConfig()) for gemm in gemms}
            # A shrink is built for the kind of GEMM that follows it.
            kinds = {gemm.hopper: gemm for gemm in gemms if gemm.fused}.values()
            candidates |= {Build(op, form, *pair) for pair in itertools.product(kinds, shrinks)}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(build, candidates))


def write_table(op: Op, form: Form, tiers: Sequence[int], widths: Sequence[int] | None) -> None:
    """Tune these tiers, and save the table after each."""
    path = tuning.table_path(this_gpu(), op, form)
    saved = json.loads(path.read_text()) if path.exists() else []
    rows = {(row["tokens"], row["outputs"]): row for row in saved}
    path.parent.mkdir(exist_ok=True)
    tuning.table.cache_clear()
    lora.tuned_rows.cache_clear()
    kept = [
        row for row in tuning.table(this_gpu(), torch.bfloat16, op, form) if row.tokens not in tiers
    ]
    in_use: set[object] = {each for row in kept for each in (row.plain, row.adapted, row.shrink)}
    for tier in tiers:
        for width in WIDTHS[op]:
            if not (widths and width) or width in widths:
                row = tune(op, form, tier, width, in_use)
                in_use |= {row.plain, row.adapted, row.shrink}
                rows[tier, width] = dataclasses.asdict(row)
        torch.cuda.empty_cache()
        path.write_text("[\n" + ",\n".join(json.dumps(rows[key]) for key in sorted(rows)) + "\n]\n")


def tiers_of(op: Op, form: Form) -> Sequence[int]:
    """The tiers of a table, or none if there is no such table."""
    if form == "dense" or op == "experts":
        return TIERS[op]
    has_table = op == "linear" or (op == "swiglu" and form in ("fp8", "int4"))
    return QUANTIZED_TIERS if has_table else ()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", nargs="+", choices=TIERS, default=list(TIERS))
    parser.add_argument("--forms", nargs="+", choices=get_args(Form), default=get_args(Form))
    parser.add_argument("--tokens", type=int, nargs="+", help="Only these tiers.")
    parser.add_argument("--widths", type=int, nargs="+", help="Only these widths of output.")
    options = parser.parse_args()
    tables = {
        (op, form): tiers
        for form, op in itertools.product(options.forms, options.ops)
        if (tiers := [n for n in tiers_of(op, form) if n in (options.tokens or [n])])
    }
    build_kernels(tables)
    with torch.cuda.stream(torch.cuda.Stream()):
        for (op, form), tiers in tables.items():
            write_table(op, form, tiers, options.widths)


if __name__ == "__main__":
    main()
