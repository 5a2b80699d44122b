"""Time kernel settings on this GPU and write its tables for `ops/kernels/tuning.py`.

    python -m tools.tune [--ops linear swiglu ...] [--tokens 16 32 ...]

It prints each candidate's microseconds. Tiers that are not measured keep their rows.
"""

import argparse
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence

import torch

from compiled_lora.ops.kernels import gpu, lora, tuning
from compiled_lora.ops.kernels.tuning import LinearConfig, Op, ShrinkConfig, Tuning
from tools.problems import EXPERTS, TOP_K, Problem

DENSE_TIERS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 8192)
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


def fused(
    m: int,
    n: int,
    k: int,
    stages: int,
    r: int = 64,
    *,
    warps: int | None = None,
    transposed: bool | None = None,
    descriptors: bool = True,
    persistent: bool = False,
    gemv: bool = False,
) -> LinearConfig:
    """A candidate for our own GEMM. By default, few rows are transposed."""
    return LinearConfig(
        fused=True,
        block_m=m,
        block_n=n,
        block_k=k,
        block_r=r,
        stages=stages,
        warps=warps or (8 if m * n > 128 * 128 else 4),
        transposed=m < 64 if transposed is None else transposed,
        descriptors=descriptors,
        persistent=persistent,
        gemv=gemv,
    )


def library(tokens: int) -> Iterator[LinearConfig]:
    """Candidates that leave the base GEMM to the vendor library, and only add the expand."""
    yield LinearConfig(block_m=32 if tokens > 16 else 16, block_r=64)
    if tokens >= 128:
        yield LinearConfig(block_m=64, block_n=128, block_r=64 if tokens <= 512 else 16)


def linear_candidates(tokens: int) -> Iterator[LinearConfig]:
    yield from library(tokens)
    if tokens <= 32:
        for n, k, stages in [(64, 128, 4), (64, 128, 7), (64, 256, 4), (128, 128, 4)]:
            yield fused(tokens, n, k, stages, 128)
        yield fused(tokens, 64, 128, 4)
        yield fused(tokens, 16, 512, 4, 128, transposed=False, descriptors=False)
        yield fused(tokens, 32, 256, 5, 128, transposed=False, descriptors=False)
    if tokens == 192:
        yield fused(64, 256, 64, 5, warps=8)
    if 64 <= tokens <= 256:
        yield from (fused(32, 64, 128, 6), fused(64, 64, 128, 5), fused(64, 32, 128, 6))
        yield fused(64, 128, 128, 4, 128, transposed=True)
    if 128 <= tokens <= 2048:
        for m, n, stages in [(64, 128, 6), (128, 64, 6), (128, 128, 3), (128, 128, 5)]:
            yield fused(m, n, 64, stages)
        yield from (fused(128, 128, 64, 5, warps=8), fused(128, 256, 64, 3))
    if tokens >= 384:
        yield from (fused(128, 256, 64, 3, r, persistent=True) for r in (16, 32))


def swiglu_candidates(tokens: int) -> Iterator[LinearConfig]:
    yield LinearConfig()
    if tokens <= 64:
        yield from (fused(tokens, 64, k, stages) for k, stages in [(64, 5), (128, 3), (128, 5)])
        yield fused(tokens, 128, 64, 5, warps=8, transposed=True)
    else:
        yield from (fused(128, 64, 64, stages) for stages in (3, 5))
        yield from (fused(128, 128, 64, 4, r, warps=8) for r in (16, 32))
        yield fused(64, 128, 64, 5, 32, warps=8)
    if tokens >= 384:
        for stages, r in [(3, 32), (3, 16), (4, 16)]:
            yield fused(128, 128, 64, stages, r, warps=8, persistent=True)


def gate_candidates(tokens: int) -> Iterator[LinearConfig]:
    yield from library(tokens)
    with_pointers = functools.partial(fused, transposed=False, descriptors=False)
    yield from (with_pointers(16, 16, k, stages) for k, stages in [(512, 4), (1024, 3)])
    if tokens <= 64:
        for n, k, warps in [(2, 2048, 8), (4, 2048, 8), (8, 1024, 8), (4, 1024, 4)]:
            yield with_pointers(1, n, k, 1, warps=warps, gemv=True)
    if tokens >= 256:
        yield from (with_pointers(32, 32, 256, 4), with_pointers(64, 64, 128, 4))


def experts_candidates(rows: int) -> Iterator[LinearConfig]:
    if rows <= 16:
        for descriptors in (False, True):
            shapes = [(64, 128, 3), (64, 128, 5), (64, 256, 3), (128, 128, 3), (128, 64, 4)]
            for n, k, stages in shapes:
                yield fused(16 if rows < 16 else 32, n, k, stages, descriptors=descriptors)
    else:
        for m, n, stages in [(64, 128, 4), (64, 256, 3), (128, 128, 3), (128, 256, 4)]:
            yield fused(m, n, 64, stages, 32)


CANDIDATES: dict[Op, Callable[[int], Iterator[LinearConfig]]] = {
    "linear": linear_candidates,
    "swiglu": swiglu_candidates,
    "gate": gate_candidates,
    "experts": experts_candidates,
}


def shrink_candidates(op: Op, tokens: int) -> list[ShrinkConfig]:
    """The shrink's candidates. Every GEMM is tried with the first two, and the best with all."""
    if op == "experts":
        shapes = [(16, 256, 4), (16, 512, 3)] if tokens <= 16 else [(64, 128, 4), (32, 256, 3)]
        return [ShrinkConfig(*shape, lanes) for lanes in (4, 2) for shape in shapes]
    if tokens > 1024:
        return [ShrinkConfig(*shape, 4) for shape in [(64, 128, 6), (64, 128, 4), (16, 256, 4)]]
    lanes = 32 if tokens <= 32 else 16 if tokens <= 64 else 8 if tokens <= 256 else 4
    return [
        ShrinkConfig(16, block_k, stages, each)
        for each in (lanes, 2 * lanes)
        for block_k, stages in [(512, 3), (256, 4), (512, 5)]
    ]


def problems(op: Op, tier: int, width: int) -> list[Problem]:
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
    elif tier <= 32:
        loads = [(tier, [1] * (tier // 4)), (tier, [1, 1, 1, 1, 1, 2, 2, 4] * (tier // 8))]
    else:
        loads = [(tier, [1] * (32 if tier <= 1024 else 7))]
    return [Problem(op, n, *shape, tiles) for shape in WIDTHS[op][width] for n, tiles in loads]


def tune(op: Op, tier: int, width: int) -> Tuning:
    """Time the candidates for one row of a table, and return the fastest."""
    cases = problems(op, tier, width)
    shrinks = shrink_candidates(op, tier)

    @functools.cache
    def time(adapted: bool, gemm: LinearConfig, shrink: ShrinkConfig) -> float:
        settings = Tuning(tier, width, gemm, gemm, shrink)
        total = sum(case.microseconds(settings, adapted) for case in cases)
        values = (",".join(str(int(v)) for v in dataclasses.astuple(c)) for c in (gemm, shrink))
        print(op, tier, width, "adapted" if adapted else "plain", f"{total:.1f}", *values)
        return total

    gemms = list(CANDIDATES[op](tier))
    time.__wrapped__(True, gemms[0], shrinks[0])  # a cool card flatters whichever comes first
    best = sorted(gemms, key=lambda gemm: min(time(True, gemm, s) for s in shrinks[:2]))[:2]
    adapted, shrink = min(itertools.product(best, shrinks), key=lambda pair: time(True, *pair))
    plain = min(gemms, key=lambda gemm: time(False, gemm, shrinks[0]))
    return Tuning(tier, width, plain, adapted, shrink)


def build_kernels(op: Op, tiers: Sequence[int]) -> None:
    """Build every candidate's kernels in parallel, before anything is timed."""
    shapes: list[Shape] = [(8192, (256, 256) if op == "swiglu" else (256,))]
    if op in ("gate", "experts"):  # their kernels are built for each shape
        shapes = list(itertools.chain(*WIDTHS[op].values()))
    cases = [Problem(op, 16, *shape, [1]) for shape in shapes]
    with gpu.building():
        for case, tier, adapted in itertools.product(cases, tiers, (False, True)):
            for gemm, shrink in itertools.product(
                CANDIDATES[op](tier), shrink_candidates(op, tier)
            ):
                case.run(Tuning(0, 0, gemm, gemm, shrink), adapted)


def write_table(op: Op, tiers: Sequence[int]) -> None:
    """Tune these tiers, and save the op's table after each."""
    card = gpu.Gpu.of(torch.device("cuda", torch.cuda.current_device()))
    path = tuning.TABLES / card.architecture / f"{op}.json"
    saved = json.loads(path.read_text()) if path.exists() else []
    rows = {(row["tokens"], row["outputs"]): row for row in saved}
    path.parent.mkdir(exist_ok=True)
    tuning.table.cache_clear()
    lora.tuned_rows.cache_clear()
    for tier in tiers:
        for width in WIDTHS[op]:
            rows[tier, width] = dataclasses.asdict(tune(op, tier, width))
            torch.cuda.empty_cache()
        path.write_text("[\n" + ",\n".join(json.dumps(rows[key]) for key in sorted(rows)) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", nargs="+", choices=TIERS, default=list(TIERS))
    parser.add_argument("--tokens", type=int, nargs="+", help="Only these tiers.")
    options = parser.parse_args()
    with torch.cuda.stream(torch.cuda.Stream()):
        for op in options.ops:
            tiers = [tier for tier in TIERS[op] if tier in (options.tokens or TIERS[op])]
            build_kernels(op, tiers)
            write_table(op, tiers)


if __name__ == "__main__":
    main()
