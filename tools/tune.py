"""Time kernel settings on this GPU and write its table for `ops/kernels/tuning.py`.

    python -m tools.tune [--tokens 16 32 ...] [--out FILE]

Each candidate runs in a CUDA graph over rotating weights, so that nothing stays in the L2 cache,
and must first agree with the library's GEMM. Tiers that are not measured keep their rows.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from compiled_lora.ops.kernels import gpu, tuning
from compiled_lora.ops.kernels.tuning import LinearConfig, ShrinkConfig, Tuning
from compiled_lora.ops.layout import TILE_RANK
from compiled_lora.ops.lora import fused_linear

TIERS = (16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
# For each width of output, linears (inputs, slices) of the kind that decoders have.
WIDTHS = {
    2048: [(2048, (2048,)), (6144, (2048,))],
    4096: [(4096, (4096,)), (14336, (4096,))],
    8192: [(4096, (4096, 1024, 1024))],
    16384: [(2048, (6144, 6144))],
    32768: [(4096, (14336, 14336))],
}
CALLS = 8


def linear_candidates(tokens: int) -> Iterator[LinearConfig]:
    def fused(m: int, n: int, k: int, stages: int, r: int = 64, **options: int) -> LinearConfig:
        warps = 8 if m * n > 128 * 128 else 4
        return LinearConfig(True, m, n, k, r, stages, warps, **options)  # type: ignore[arg-type]

    yield LinearConfig(block_m=min(tokens, 32), block_r=64)
    if tokens >= 64:
        yield LinearConfig(block_m=64, block_n=128, block_r=32 if tokens <= 512 else 16)
    if tokens <= 64:
        for descriptors in (False, True):
            shapes = [(32, 256, 5), (64, 128, 4), (64, 128, 7), (64, 256, 4), (128, 128, 4)]
            for n, k, stages in shapes:
                yield fused(tokens, n, k, stages, 128, transposed=True, descriptors=descriptors)
        yield fused(tokens, 16, 512, 4, 128)
        yield fused(tokens, 32, 256, 5, 128)
        yield fused(tokens, 64, 128, 4, 64, transposed=True, descriptors=True)
    if 64 <= tokens <= 512:
        yield fused(32, 64, 128, 6, transposed=True, descriptors=True)
        for m, n, k, stages in [(64, 32, 128, 6), (64, 64, 128, 5), (128, 64, 128, 3)]:
            yield fused(m, n, k, stages, descriptors=True)
    if 128 <= tokens <= 2048:
        for m, n, k, stages in [(64, 128, 64, 6), (128, 64, 64, 4), (128, 128, 64, 3)]:
            yield fused(m, n, k, stages, descriptors=True)
        yield fused(128, 128, 64, 5, descriptors=True)
        yield fused(128, 256, 64, 3, descriptors=True)
    if tokens >= 512:
        yield fused(128, 128, 64, 3, 16, descriptors=True)
        yield fused(128, 256, 64, 4, 32, descriptors=True)
        for r in (16, 32):
            yield fused(128, 256, 64, 3, r, descriptors=True, persistent=True)


def shrink_candidates(tokens: int) -> list[ShrinkConfig]:
    if tokens <= 512:
        lanes = 16 if tokens <= 64 else 8
        return [ShrinkConfig(16, k, s, lanes) for k, s in [(256, 4), (512, 3), (512, 5), (256, 3)]]
    shapes = [(32, 256, 4), (16, 256, 4), (64, 128, 4), (64, 128, 6)]
    return [ShrinkConfig(m, k, stages, 4) for m, k, stages in shapes]


class Problem:
    """One linear with rank-16 adapters, ordered by adapter as the engine orders them."""

    def __init__(self, tokens: int, inputs: int, outputs: tuple[int, ...]) -> None:
        def random(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * 0.02

        # Few tokens are requests being decoded; many are a few long prompts.
        adapters = min(tokens // 2, 32) if tokens <= 1024 else 7
        sizes = [TILE_RANK * n for size in outputs for n in (inputs, size)] * adapters
        starts = torch.tensor([0, *itertools.accumulate(sizes)][:-1], device="cuda")
        owner = torch.arange(tokens, device="cuda") * adapters // tokens
        self.x = random(tokens, inputs) * 50
        self.weights = [[random(size, inputs) for size in outputs] for _ in range(CALLS)]
        self.pools = [random(sum(sizes) // TILE_RANK, TILE_RANK) for _ in range(CALLS)]
        self.tiles = list(starts.view(adapters, -1, 2).unbind(1))
        self.spans = torch.stack([owner, owner + 1], 1).int()
        self.scales = torch.ones(adapters, device="cuda")

    def run(self, settings: Tuning, adapted: bool, call: int = 0) -> list[torch.Tensor]:
        # In a model, a plain kernel stands between two linears and keeps them from overlapping.
        self.x[0, :8].mul_(1)
        pool, scales = self.pools[call], self.scales if adapted else self.scales[:0]
        with mock.patch.object(tuning, "table", return_value=[settings]):
            return fused_linear(
                self.x, self.weights[call], [], self.tiles, pool, pool, self.spans, scales
            )

    def microseconds(self, settings: Tuning, adapted: bool) -> float:
        expected = torch.cat(self.run(tuning.UNTUNED[0], adapted), 1).float()
        try:
            actual = torch.cat(self.run(settings, adapted), 1).float()
        except OutOfResources:
            return float("inf")
        if not (actual - expected).norm() < 1e-2 * expected.norm():
            raise AssertionError(f"wrong result from {settings}")
        return replay_time(lambda call: self.run(settings, adapted, call))


def replay_time(work: Callable[[int], object]) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for call in range(CALLS):
        work(call)
    graph.capture_end()
    graph.replay()
    for _ in range(5):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1e3 / CALLS


def tune(tokens: int, width: int) -> Tuning:
    problems = [Problem(tokens, *shape) for shape in WIDTHS[width]]

    def fastest(adapted: bool, candidates: list[Tuning]) -> Tuning:
        times = [sum(p.microseconds(row, adapted) for p in problems) for row in candidates]
        for time, row in sorted(zip(times, candidates, strict=True), key=lambda pair: pair[0]):
            parts = (row.adapted, row.shrink) if adapted else (row.plain,)
            values = (",".join(str(int(v)) for v in dataclasses.astuple(part)) for part in parts)
            print(tokens, width, "adapted" if adapted else "plain", f"{time:.1f}", *values)
        return candidates[times.index(min(times))]

    shrinks = shrink_candidates(tokens)
    linears = [Tuning(tokens, width, c, c, shrinks[0]) for c in linear_candidates(tokens)]
    best = fastest(True, linears)
    best = fastest(True, [dataclasses.replace(best, shrink=shrink) for shrink in shrinks])
    return dataclasses.replace(best, plain=fastest(False, linears).plain)


def build_kernels(tiers: list[int]) -> None:
    problem = Problem(16, 256, (256,))
    with gpu.building():
        for tokens in tiers:
            for config, shrink in itertools.product(
                linear_candidates(tokens), shrink_candidates(tokens)
            ):
                for adapted in (False, True):
                    problem.run(Tuning(0, 0, config, config, shrink), adapted)


def main() -> None:
    card = gpu.describe(torch.device("cuda", torch.cuda.current_device()))
    table = tuning.TABLES / f"{card.architecture}.json"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=TIERS)
    parser.add_argument("--out", type=Path, default=table)
    options = parser.parse_args()
    rows = json.loads(table.read_text()) if table.exists() else []
    rows = [row for row in rows if row["tokens"] not in options.tokens]
    with torch.cuda.stream(torch.cuda.Stream()):
        build_kernels(options.tokens)
        for tokens, width in itertools.product(options.tokens, WIDTHS):
            rows.append(dataclasses.asdict(tune(tokens, width)))
            rows.sort(key=lambda row: (row["tokens"], row["outputs"]))
            options.out.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
