"""Single ops at the sizes that decoders have, timed under a given kernel setting."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from compiled_lora.ops.experts import expert_linear, expert_routes, expert_swiglu
from compiled_lora.ops.gate import gate_gemm
from compiled_lora.ops.kernels import lora, tuning
from compiled_lora.ops.kernels.tuning import Form, Op, Tuning
from compiled_lora.ops.layout import TILE_RANK
from compiled_lora.ops.lora import fused_linear, fused_swiglu
from compiled_lora.ops.norm import add_rms_norm
from compiled_lora.ops.packed import FP8, STRIPE, Packed, PackedArguments
from compiled_lora.ops.quantized import (
    quantized_expert_linear,
    quantized_linear,
    quantized_swiglu,
    round_rows,
)

REPLAYS = 4
EXPERTS = 128
TOP_K = 8


def random(*shape: int) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=0.02)


def random_weight(form: Form, *shape: int) -> Tensor | Packed[Tensor]:
    """A weight [..., N, K]. `any_4bit` is like NF4: a table, and a scale for each 64 inputs."""
    if form == "dense":
        return random(*shape)
    *experts, outputs, inputs = shape

    def scales(*groups: int) -> Tensor:
        return (torch.rand(*experts, *groups, outputs, device="cuda") + 0.5) / 200

    if form in ("int4", "any_4bit"):
        words = (*experts, outputs, inputs // 4)
        codes = torch.randint(-(2**15), 2**15, words, dtype=torch.int16, device="cuda")
        if form == "int4":
            return Packed(codes, group_scales=scales(inputs // STRIPE))
        table = tuple((code - 7.5) ** 3 / 50 for code in range(16))
        return Packed(codes, group_scales=scales(inputs // 64), group_size=64, table=table)
    codes = (random(*shape) * 200).to(FP8)
    if form == "fp8_blocks":
        return Packed(codes, group_scales=scales(inputs // STRIPE))
    return Packed(codes, row_scales=scales())


def _owners(tokens: int, adapters: int) -> Tensor:
    """Each row's adapter, in rising order.

    Few tokens are divided evenly. Many are up to 256 requests, by Zipf's law, and two prompts.
    """
    if tokens <= 128 or adapters < 32:
        return torch.arange(tokens) * adapters // tokens
    generator = torch.Generator().manual_seed(0)
    weights = 1 / (1 + torch.randperm(adapters, generator=generator))
    requests = torch.multinomial(weights, min(tokens, 256), True, generator=generator)
    prompts = requests[torch.arange(tokens - len(requests)) % 2]
    return torch.cat([requests, prompts]).sort().values


class Problem:
    """One op at one size, with random inputs, to be timed under different kernel settings.

    Each call has weights of its own, so that nothing stays in the L2 cache.
    """

    def __init__(
        self,
        op: Op,
        form: Form,
        tokens: int,
        inputs: int,
        outputs: Sequence[int],
        tiles: Sequence[int],
    ) -> None:
        """`tiles` is each adapter's count. Rows are ordered by adapter, as the engine has them.

        With no tiles, the rows have one adapter, which leaves this linear alone.
        """
        self.op = op
        self.form = form
        self._calls = 12 if tokens <= 128 else 6 if tokens <= 1024 else 3
        """Of the op, in the CUDA graph that is timed."""
        is_absent = not tiles
        tiles = tiles or [1]
        experts = EXPERTS if op == "experts" else 1
        sizes = [experts * TILE_RANK * n for size in outputs for n in (inputs, size)] * sum(tiles)
        starts = torch.tensor([0, *itertools.accumulate(sizes)][:-1]).view(sum(tiles), -1, 2)
        absent = torch.full_like(starts, -1)
        table = torch.cat([absent if is_absent else starts, absent], 2).cuda()
        ends = torch.tensor([0, *itertools.accumulate(tiles)], dtype=torch.int32)
        owner = _owners(tokens, len(tiles))
        self._spans = torch.stack([ends[owner], ends[owner + 1]], 1).cuda()
        self._tile_tables = list(table.unbind(1))
        self._scales = torch.ones(sum(tiles), device="cuda")
        self._pools = [random(sum(sizes) // TILE_RANK, TILE_RANK) for _ in range(self._calls)]
        if op == "experts":
            # Calls differ in their routes instead. Only the first linear's pairs share rows.
            self._x = random(tokens if len(outputs) == 2 else tokens * TOP_K, inputs) * 50
            weight = random_weight(form, experts, sum(outputs), inputs)
            choices = torch.rand(self._calls, tokens, experts, device="cuda").topk(TOP_K).indices
            self._weights = [[weight]] * self._calls
            self._routes = [expert_routes(own, experts) for own in choices]
        else:
            self._x = random(tokens, inputs) * 50
            self._weights = [
                [random_weight(form, size, inputs) for size in outputs] for _ in range(self._calls)
            ]
        self._quantized_x = list(round_rows(self._x)) if form in ("fp8", "fp8_blocks") else []
        self._expected: dict[bool, Tensor] = {}

    def run(self, settings: Tuning, adapted: bool, call: int = 0) -> Sequence[Tensor]:
        """Call the op once, with these settings and the weights of this `call`."""
        # In a model, a norm stands between two linears.
        add_rms_norm([self._x[:1]], [self._x[0]], 1e-6, 0.0)
        x = self._x
        weights = self._weights[call]
        pool = self._pools[call]
        scales = self._scales if adapted else self._scales[:0]
        adapters = (self._tile_tables, pool, pool, self._spans, scales)
        with self._using(settings):
            if self.form != "dense":
                return self._run_quantized(call, adapters)
            match self.op:
                case "linear":
                    return list(fused_linear(x, weights, [], *adapters, reads_ahead=True))
                case "swiglu":
                    return [fused_swiglu(x, weights, [], *adapters, reads_ahead=True)]
                case "gate":
                    return [
                        gate_gemm(x, weights[0], None, torch.float32, *adapters, reads_ahead=True)
                    ]
                case "experts":
                    operands = (x, weights[0], None, *self._routes[call], *adapters)
                    if len(self._tile_tables) == 2:
                        return [expert_swiglu(*operands)]
                    return [expert_linear(*operands, reads_ahead=True)]

    def _run_quantized(self, call: int, adapters: tuple[object, ...]) -> Sequence[Tensor]:
        operands = (self._x, self._quantized_x, *PackedArguments.of(self._weights[call]))
        if self.op == "experts":
            return [quantized_expert_linear(*operands, None, *self._routes[call], *adapters)]
        if self.op == "swiglu":
            return quantized_swiglu(*operands, [], *adapters, quantizes=bool(self._quantized_x))[:1]
        return list(quantized_linear(*operands, [], *adapters))

    def microseconds(self, settings: Tuning, adapted: bool) -> float:
        """The time of one call in a CUDA graph. Its result must match the untuned setting's."""
        if adapted not in self._expected:
            self._expected[adapted] = self._output(tuning.untuned(self.op, self.form)[0], adapted)
        expected = self._expected[adapted]
        try:
            actual = self._output(settings, adapted)
        except OutOfResources:
            return float("inf")
        if not (actual - expected).norm() < 1e-2 * expected.norm():
            raise AssertionError(f"wrong result from {settings}")
        graph = torch.cuda.CUDAGraph()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS)]
        graph.capture_begin()
        for call in range(self._calls):
            self.run(settings, adapted, call)
        graph.capture_end()
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        times: list[float] = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return statistics.median(times) * 1e3 / self._calls

    def _output(self, settings: Tuning, adapted: bool) -> Tensor:
        return torch.cat(list(self.run(settings, adapted)), 1).float()

    @contextlib.contextmanager
    def _using(self, settings: Tuning) -> Iterator[None]:
        """Make this op use `settings`.

        Other ops, such as the linear under an unfused activation, keep their tables.
        """
        module, name = (tuning, "table") if self.op == "experts" else (lora, "tuned_rows")
        look_up = getattr(module, name)

        def rows(*arguments: object) -> Sequence[Tuning]:
            is_own = self.op in arguments and self.form in arguments
            return [settings] if is_own else look_up(*arguments)

        with mock.patch.object(module, name, rows):
            yield
