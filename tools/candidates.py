"""The kernel settings that `tools.tune` tries, for each op, form of weight and number of tokens."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

from compiled_lora.ops.kernels.tuning import Form, LinearConfig, Op, ShrinkConfig
from compiled_lora.ops.packed import STRIPE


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


def hopper(
    m: int, n: int, k: int, stages: int, r: int = 0, *, copies_out: bool = False
) -> LinearConfig:
    """A candidate for Hopper's own GEMM. With about 160 KB of stages, a shrink fits beside it."""
    config = fused(m, n, k, stages, r or min(k, 128), transposed=m <= 64, descriptors=copies_out)
    return dataclasses.replace(config, hopper=True, warps=4 if m <= 64 else 8)


def _split(configs: list[LinearConfig], *parts: int) -> Iterator[LinearConfig]:
    return (dataclasses.replace(c, parts=n) for c, n in itertools.product(configs, parts))


def library(tokens: int) -> Iterator[LinearConfig]:
    """Candidates that leave the base GEMM to the vendor library, and only add the expand."""
    yield LinearConfig(block_m=32 if tokens > 16 else 16, block_r=64)
    if tokens >= 128:
        yield LinearConfig(block_m=64, block_n=128, block_r=64 if tokens <= 512 else 16)


def linear_candidates(tokens: int) -> Iterator[LinearConfig]:
    yield from library(tokens)
    if tokens <= 32:
        rows = max(tokens, 16)
        for n, k, stages in [(64, 128, 4), (64, 128, 7), (64, 256, 4), (128, 128, 4)]:
            yield fused(rows, n, k, stages, 128)
        yield fused(rows, 64, 128, 4)
        yield fused(rows, 16, 512, 4, 128, transposed=False, descriptors=False)
        yield fused(rows, 32, 256, 5, 128, transposed=False, descriptors=False)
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
        rows = max(tokens, 16)
        yield from (fused(rows, 64, k, stages) for k, stages in [(64, 5), (128, 3), (128, 5)])
        yield from (fused(rows, 64, k, stages, 32) for k, stages in [(64, 5), (128, 3)])
        yield fused(rows, 128, 64, 5, warps=8, transposed=True)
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


def hopper_linear_candidates(tokens: int) -> Iterator[LinearConfig]:
    """On Hopper, its own GEMM competes with those portable ones that ever beat it."""
    if tokens <= 8:
        yield from (hopper(8, 64, 128, stages) for stages in (8, 5))
        yield from (hopper(8, 32, 256, stages) for stages in (5, 4))
        yield from (hopper(8, 32, 256, 8, 256), hopper(8, 16, 256, 12, 256))
    elif tokens <= 32:
        yield hopper(tokens, 64, 128, 7 if tokens <= 16 else 6)
        yield hopper(tokens, 32, 256, 6 if tokens <= 16 else 5)
    if 64 <= tokens <= 128:
        yield from (hopper(32, 64, 128, stages) for stages in (6, 8))
    if 64 <= tokens <= 256:
        yield from (fused(64, 64, 128, 5), hopper(64, 64, 128, 5), hopper(64, 128, 64, 6))
    if 128 <= tokens <= 512:
        yield fused(64, 128, 64, 6)
    if 128 <= tokens <= 1536:
        yield from (hopper(128, 128, 64, 6, copies_out=True), fused(128, 128, 64, 5, warps=8))
        yield from (hopper(128, 256, 64, 4, copies_out=True), fused(128, 256, 64, 3))
    if tokens >= 640:
        yield hopper(128, 256, 64, 4, 16 if tokens > 2048 else 32, copies_out=True)
        yield fused(128, 256, 64, 3, 32, persistent=True)
    if tokens >= 128:
        yield LinearConfig(block_m=64, block_n=128, block_r=64 if tokens <= 512 else 16)


def hopper_swiglu_candidates(tokens: int) -> Iterator[LinearConfig]:
    yield LinearConfig()
    if tokens <= 32:
        yield from (hopper(tokens, 64, 128, stages) for stages in (4, 3))
        yield hopper(8, 64, 128, 6) if tokens <= 8 else hopper(tokens, 64, 64, 8)
    elif tokens <= 64:
        yield from (hopper(64, 64, 64, 6), fused(64, 64, 64, 5))
    else:
        yield hopper(128, 128, 64, 4, 16 if tokens > 2048 else 64, copies_out=True)
        yield fused(128, 128, 64, 4, 32, warps=8)
        if tokens <= 384:
            yield from (hopper(128, 64, 64, 5), fused(128, 64, 64, 5))
        else:
            yield fused(128, 128, 64, 3, 32, warps=8, persistent=True)


def hopper_gate_candidates(tokens: int) -> Iterator[LinearConfig]:
    yield from gate_candidates(tokens)
    if tokens <= 256:
        yield hopper(8, 16, 256, 8, 256)


def hopper_experts_candidates(rows: int) -> Iterator[LinearConfig]:
    if rows <= 16:
        m = 16 if rows < 16 else 32
        yield from (hopper(m, 128, 64, 8), hopper(m, 128, 64, 5))
        yield from (fused(m, n, 128, 3) for n in (64, 128))
    else:
        yield from (hopper(128, 256, 64, 4, r) for r in (16, 32))
        yield from (hopper(64, 128, 64, 6, 32), fused(128, 256, 64, 4, 32))


_HOPPER: dict[Op, Callable[[int], Iterator[LinearConfig]]] = {
    "linear": hopper_linear_candidates,
    "swiglu": hopper_swiglu_candidates,
    "gate": hopper_gate_candidates,
    "experts": hopper_experts_candidates,
}
_DENSE: dict[Op, Callable[[int], Iterator[LinearConfig]]] = {
    "linear": linear_candidates,
    "swiglu": swiglu_candidates,
    "gate": gate_candidates,
    "experts": experts_candidates,
}


def fp8_candidates(tokens: int) -> Iterator[LinearConfig]:
    """For FP8 on both sides."""
    if tokens <= 32:
        shapes = [(64, 256, 4), (64, 256, 6), (64, 128, 5), (128, 128, 4)]
        ranks = 32 if tokens <= 8 else 128
        yield from _split([fused(max(tokens, 16), *shape, ranks) for shape in shapes], 1, 2)
    if 64 <= tokens <= 256:
        yield from (fused(32, 64, 256, 5), fused(64, 64, 256, 5), fused(64, 64, 128, 6))
        yield from _split([fused(64, 128, 128, 4, transposed=True)], 1, 2)
    if 64 <= tokens <= 1024:
        yield from _split([fused(64, 128, 128, 6), fused(128, 64, 128, 4)], 1, 2)
    if 128 <= tokens <= 2048:
        yield from _split([fused(128, 128, 128, 3, 32), fused(128, 128, 128, 6, warps=8)], 1, 2, 4)
        yield fused(128, 256, 128, 4, 32)
    if tokens >= 512:
        yield from (fused(128, 256, 128, 3, r, persistent=True) for r in (16, 32))
        yield fused(256, 128, 128, 3, 16, persistent=True)
        yield from (fused(128, 256, 128, 4, 16), fused(128, 128, 128, 3, 16))


def fp8_blocks_candidates(tokens: int) -> Iterator[LinearConfig]:
    """A step is one block, and its product takes a second accumulator."""
    weight_first = functools.partial(fused, transposed=True)
    if tokens <= 64:
        rows = max(tokens, 16)
        configs = [weight_first(rows, 64, STRIPE, stages, 32) for stages in (4, 8)]
        yield from _split([*configs, weight_first(rows, 128, STRIPE, 5, 32, warps=8)], 1, 2, 4)
    else:
        configs = [weight_first(64, 128, STRIPE, 4, 32), weight_first(128, 64, STRIPE, 4, 32)]
        configs += [weight_first(128, 128, STRIPE, 5, 32, warps=8)]
        yield from _split(configs, 1, 2) if tokens <= 512 else configs
        yield weight_first(128, 128, STRIPE, 5, 16, warps=8, persistent=True)


def widening_candidates(tokens: int) -> Iterator[LinearConfig]:
    """For weights that are widened in registers, where they must be the first operand."""
    weight_first = functools.partial(fused, transposed=True)
    if tokens <= 8:
        shapes = [(16, 512, 4, 4), (16, 1024, 3, 8), (32, 512, 3, 4), (32, 1024, 3, 8)]
        for n, k, stages, warps in [*shapes, (32, 512, 5, 4), (32, 256, 4, 2), (64, 512, 3, 4)]:
            config = weight_first(tokens, n, k, stages, 32, warps=warps, descriptors=False)
            yield dataclasses.replace(config, by_warps=True)
    if tokens <= 32:
        rows = max(tokens, 16)
        shapes = [(64, 256, 4, 4), (64, 128, 5, 4), (128, 128, 4, 4), (128, 256, 4, 8)]
        configs = [weight_first(rows, n, k, stages, 32, warps=w) for n, k, stages, w in shapes]
        yield from _split(configs, 1, 2, 4)
    if 64 <= tokens <= 256:
        configs = [weight_first(64, n, 128, 4, 32) for n in (64, 128)]
        yield from _split(configs, 1, 2, 4)
    if 128 <= tokens <= 2048:
        yield from _split([weight_first(128, 64, 128, 3, 32)], 1, 2)
        yield from _split([weight_first(128, 128, 128, 4, warps=8)], 1, 2, 4)
    if tokens >= 256:
        yield LinearConfig()


def quantized_swiglu_candidates(form: Form, tokens: int) -> Iterator[LinearConfig]:
    yield LinearConfig()
    if tokens <= 64:
        shapes = [(64, 128, 4, 32), (64, 256, 3, 32)]
        yield from (fused(max(tokens, 16), *shape, transposed=True) for shape in shapes)
    elif form == "fp8":
        yield from (fused(128, 64, 128, 3, 32), fused(128, 128, 128, 4, 32, warps=8))
        if tokens >= 512:
            yield from (fused(128, 128, 128, s, 16, warps=8, persistent=True) for s in (3, 4))
    elif tokens <= 2048:
        yield fused(128, 128, 128, 4, 32, warps=8, transposed=True)


def quantized_experts_candidates(form: Form, rows: int) -> Iterator[LinearConfig]:
    for block_m in [max(2 * rows, 16)] if rows <= 16 else [64, 128]:
        for n, stages, warps in [(64, 3, 4), (128, 3, 4), (128, 4, 8)]:
            yield fused(block_m, n, STRIPE, stages, 32, warps=warps, transposed=True)
    if form == "fp8" and rows > 16:
        yield from (fused(m, n, 128, 3, 32) for m, n in [(64, 128), (128, 128), (128, 256)])


def gemm_candidates(op: Op, form: Form, tokens: int, is_hopper: bool) -> list[LinearConfig]:
    """For experts, `tokens` counts one expert's rows."""
    if form == "dense":
        return list((_HOPPER if is_hopper else _DENSE)[op](tokens))
    if op == "experts":
        return list(quantized_experts_candidates(form, tokens))
    if op == "swiglu":
        return list(quantized_swiglu_candidates(form, tokens))
    by_form = {"fp8": fp8_candidates, "fp8_blocks": fp8_blocks_candidates}
    return list(by_form.get(form, widening_candidates)(tokens))


def shrink_candidates(op: Op, tokens: int) -> list[ShrinkConfig]:
    """The shrink's candidates. Every GEMM is tried with the first, and the best with all."""
    if op == "experts":
        shapes = [(16, 512, 3), (16, 256, 4)] if tokens <= 16 else [(64, 128, 3), (64, 64, 4)]
        return [ShrinkConfig(*shape, lanes) for lanes in (2, 4) for shape in shapes]
    if tokens > 1024:
        return [ShrinkConfig(*shape, 4) for shape in [(64, 128, 4), (64, 128, 6), (32, 256, 3)]]
    lanes = 32 if tokens <= 32 else 16
    candidates = [
        ShrinkConfig(16, k, stages, lanes) for k, stages in [(512, 3), (256, 4), (512, 5)]
    ]
    if tokens >= 128:
        candidates += [ShrinkConfig(16, 256, 3), ShrinkConfig(16, 512, 3, lanes=8)]
        candidates += [ShrinkConfig(16, 512, 3, parts=2)]
        candidates += [ShrinkConfig(16, 512, 3, 128 if tokens > 512 else 64, band=64)]
    if tokens >= 256:
        candidates += [ShrinkConfig(64, 128, 4, lanes=32), ShrinkConfig(32, 256, 3)]
    return candidates
