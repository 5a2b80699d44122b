"""Time `paged_attention` against the kernels that torch ships, which get an unpaged cache.

python -m tools.compare_attention
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from compiled_lora.ops.attention import paged_attention
from compiled_lora.ops.layout import PAGE_SIZE, SEGMENT_TOKENS, Segment
from compiled_lora.ops.quantize_kv import quantize_kv

HEADS = 32
KV_HEADS = 8
DIM = 128
# Requests, their tokens of context, and how many of those are new.
CASES = [
    (24, 320, 320),
    (8, 1024, 1024),
    (1, 8192, 8192),
    (1, 8192, 1),
    (32, 2048, 1),
    (128, 384, 1),
]


def kernels(requests: int, context: int, new: int) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each kernel's name and a call of it. Run ours first: the others are checked against it."""
    q = torch.randn(requests, new, HEADS, DIM, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, requests, context, KV_HEADS, DIM, device="cuda", dtype=torch.bfloat16)
    out = torch.empty_like(q)
    pages_each = context // PAGE_SIZE
    segments = [
        Segment(
            first_row=request * new + done,
            num_rows=min(new - done, SEGMENT_TOKENS),
            first_position=context - new + done,
            first_page=request * pages_each,
        )
        for request in range(requests)
        for done in range(0, new, SEGMENT_TOKENS)
    ]
    table = torch.tensor(segments, dtype=torch.int32, device="cuda")
    pages = torch.arange(requests * pages_each, dtype=torch.int32, device="cuda")[:, None]
    decodes, prefills = (table, table[:0]) if new == 1 else (table[:0], table)
    rows = [tensor.flatten(0, 1) for tensor in (out, q, k, v)]
    scales = torch.ones(2, device="cuda")
    fp8 = (torch.empty_like(rows[0]), rows[1], *quantize_kv(rows[2], rows[3], scales))
    tables = (pages, decodes, prefills)
    yield "ours_fp8", lambda: paged_attention(*fp8, *tables, DIM**-0.5, 0, kv_scales=scales)
    yield "ours", lambda: paged_attention(*rows, *tables, DIM**-0.5, 0)

    def theirs() -> torch.Tensor:
        query, key, value = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(query, key, value, is_causal=new > 1, enable_gqa=True)

    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            torch.testing.assert_close(theirs().transpose(1, 2), out, atol=0.03, rtol=0.03)
            yield backend.name.lower(), theirs


def microseconds(kernel: Callable[[], object]) -> float:
    """The time of a call in a CUDA graph, with the L2 cache emptied before each replay."""
    kernel()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel()
    return 1e3 * float(do_bench(graph.replay, return_mode="median"))


if __name__ == "__main__":
    for case in CASES:
        print(case, *(f"{name} {microseconds(kernel):.0f}" for name, kernel in kernels(*case)))
