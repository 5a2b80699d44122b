"""Random problems for the recurrent ops, with float64 answers worked out a token at a time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from compiled_lora.ops import recurrent
from compiled_lora.ops.layout import PAGE_SIZE, Recurrence, Run, RunTables
from tests.ops.cases import assert_close

OPS = ("causal_conv", "gated_delta_rule", "selective_scan")
MIXED = [(0, 131), (90, 1), (63, 2), (63, 70), (0, 1), (126, 3), (64, 64), (5, 4)]
"""(tokens before, new tokens). Up to three new tokens are a decode and its drafts."""


@dataclass
class RecurrentCase:
    """An op's arguments, and what it should leave in `out` and in `state`."""

    op: str
    inputs: tuple
    out: torch.Tensor
    state: torch.Tensor
    tables: RunTables
    expected_out: torch.Tensor
    expected_state: torch.Tensor

    @property
    def arguments(self):
        return (self.out, *self.inputs, self.state, *self.tables)

    def launch_kernels(self):
        from compiled_lora.ops.kernels import conv, scan

        if self.op == "causal_conv":
            conv.convolve(self.out, *self.inputs, self.state, self.tables)
        else:
            recurrence = Recurrence(*self.inputs, self.op == "gated_delta_rule")
            scan.scan(self.out, recurrence, self.state, self.tables)

    def run(self, *, kernels=False):
        self.launch_kernels() if kernels else getattr(recurrent, self.op)(*self.arguments)

    def results(self):
        """(actual, expected), for every row but the padding and every slot that has a value."""
        has_value = self.expected_state.flatten(1).isfinite().all(1)
        return [
            (self.out[:-1].flatten(1), self.expected_out.flatten(1)),
            (self.state[has_value].flatten(1), self.expected_state[has_value].flatten(1)),
        ]

    def check(self, *, kernels=False):
        self.run(kernels=kernels)
        for actual, expected in self.results():
            assert_close(actual, expected, self.out.dtype)
        assert (self.out[-1] == 7).all(), "a padding row was written"
        assert torch.equal(self.state.isnan(), self.expected_state.isnan())


def recurrent_case(
    op, requests=MIXED, heads=4, key_heads=2, key_dim=24, value_dim=40, *,
    width=4, repeats_keys=False, dtype=torch.float32, device="cpu",
):  # fmt: skip
    """Odd requests save in place, and each page's end is saved. Unused slots hold NaN."""
    torch.manual_seed(0)
    num_rows = sum(new for _, new in requests) + 1
    if op == "causal_conv":
        inputs, step, shape = _convolution(num_rows, heads * value_dim, width, dtype, device)
    else:
        sizes = (num_rows, heads, key_heads, key_dim, value_dim)
        inputs, step, shape = _recurrence(op, *sizes, repeats_keys, dtype, device)
    state_dtype = dtype if op == "causal_conv" else torch.float32
    before, after, outputs = {}, {}, []
    saves, decodes, prefills, blocks = [], [Run(0, 0, 0, 0)], [], []
    for index, (cached, new) in enumerate(requests):
        source = len(before) + len(after) + 1 if cached else 0
        memory = torch.zeros(shape, dtype=torch.float64, device=device)
        if cached:
            memory = before[source] = torch.randn_like(memory).to(state_dtype).double()
        run = Run(len(saves), new, cached, source, len(blocks))
        for count in range(1, new + 1):
            y, memory = step(len(saves), memory)
            outputs.append(y)
            slot = 0
            if new <= 3 or count == new or (cached + count) % PAGE_SIZE == 0:
                is_in_place = source and index % 2 and count == (1 if new <= 3 else new)
                slot = source if is_in_place else len(before) + len(after) + 1
                after[slot] = memory
            saves.append(slot)
        (decodes if new <= 3 else prefills).append(run)
        if new > 3:
            blocks += [len(prefills) - 1] * len(
                {p // PAGE_SIZE for p in range(cached, cached + new)}
            )

    def slots(values):
        held = torch.full((max(before | after) + 2, *shape), torch.nan, device=device).double()
        for slot, value in values.items():
            held[slot] = value
        return held

    as_tensors = [
        torch.tensor(t, device=device).int() for t in ([*saves, 0], decodes, prefills, blocks)
    ]
    tables = RunTables(*as_tensors)._replace(prefills=as_tensors[2].view(-1, len(Run._fields)))
    out = torch.full((num_rows, *outputs[0].shape), 7, dtype=dtype, device=device)
    state = slots(before).to(state_dtype)
    return RecurrentCase(
        op, inputs, out, state, tables, torch.stack(outputs), slots(before | after)
    )


def _convolution(num_rows, channels, width, dtype, device):
    x = torch.randn(num_rows, channels + 16, device=device).to(dtype)[:, 8:-8]
    weight = torch.randn(channels, width, device=device).to(dtype)
    has_all = width == 4
    bias = torch.randn(channels, device=device).to(dtype) if has_all else None

    def step(row, history):
        window = torch.cat([history, x[row, None].double()])
        y = (window * weight.T).sum(0)
        return F.silu(y + bias) if has_all else y, window[1:]

    return (x, weight, bias, has_all), step, (width - 1, channels)


def _recurrence(op, num_rows, heads, key_heads, key_dim, value_dim, repeats_keys, dtype, device):
    """q, k and v are slices of one projection, as they are in a model."""
    sizes = [key_heads * key_dim] * 2 + [heads * value_dim]
    parts = torch.randn(num_rows, sum(sizes), device=device).to(dtype).split(sizes, 1)
    q, k, v = (
        t.unflatten(1, (n, -1)) for t, n in zip(parts, (key_heads, key_heads, heads), strict=True)
    )
    rates = torch.logspace(-3, 1.5, heads, device=device)
    log_decay = -torch.rand(num_rows, heads, device=device) * rates
    beta = torch.rand(num_rows, heads, device=device).to(dtype)
    if repeats_keys:
        k[:], beta[:] = k[0].clone(), 0.95

    def step(row, memory):
        query, key = (t[row].double().repeat_interleave(heads // key_heads, 0) for t in (q, k))
        memory = memory * log_decay[row].double().exp()[:, None, None]
        write = v[row].double()
        if op == "gated_delta_rule":
            query, key = F.normalize(query) * key_dim**-0.5, F.normalize(key)
            write = write - torch.einsum("hvk,hk->hv", memory, key)
        memory = memory + torch.einsum("h,hv,hk->hvk", beta[row].double(), write, key)
        return torch.einsum("hvk,hk->hv", memory, query), memory

    return (q, k, v, log_decay, beta), step, (heads, value_dim, key_dim)


def check_isolation(op, *, kernels=False, **options):
    """NaN in a prompt's second page and in a decode spoils no other run, and no earlier page."""
    case = recurrent_case(op, [(30, 60), (30, 60), (90, 1), (70, 1)], **options)
    for x in case.inputs[: 1 if op == "causal_conv" else 5]:
        x[[50, 120, -1]] = torch.nan
    case.run(kernels=kernels)
    clean = [*range(34), *range(60, 120), 121]
    assert case.out[[50, 120]].isnan().all()
    assert_close(case.out[clean].flatten(1), case.expected_out[clean].flatten(1))
