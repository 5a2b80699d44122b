"""Time `paged_attention` against the kernels that torch ships, which get an unpaged cache.

python -m tools.compare_attention
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from compiled_lora.ops.attention import paged_attention
from compiled_lora.ops.layout import PAGE_SIZE, SEGMENT_TOKENS

HEADS, KV_HEADS, DIM = 32, 8, 128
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
    options = {"device": "cuda", "dtype": torch.bfloat16}
    q = torch.randn(requests, new, HEADS, DIM, **options)
    k, v = torch.randn(2, requests, context, KV_HEADS, DIM, **options)
    each, out = context // PAGE_SIZE, torch.empty_like(q)
    spans = [
        (
            request * new + done,
            min(new - done, SEGMENT_TOKENS),
            context - new + done,
            request * each,
        )
        for request in range(requests)
        for done in range(0, new, SEGMENT_TOKENS)
    ]
    table = torch.tensor(spans, dtype=torch.int32, device="cuda")
    pages = torch.arange(requests * each, dtype=torch.int32, device="cuda")
    work = (table, table[:0]) if new == 1 else (table[:0], table)
    rows = [tensor.flatten(0, 1) for tensor in (out, q, k, v)]
    yield "ours", lambda: paged_attention(*rows, pages, *work, DIM**-0.5, 0)

    def theirs() -> torch.Tensor:
        heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(*heads, is_causal=new > 1, enable_gqa=True)

    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            torch.testing.assert_close(theirs().transpose(1, 2), out, atol=0.03, rtol=0.03)
            yield backend.name.lower(), theirs


def microseconds(kernel: Callable[[], object]) -> float:
    """In a CUDA graph, with the L2 cache emptied before each replay."""
    kernel()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel()
    return 1e3 * do_bench(graph.replay, return_mode="median")


if __name__ == "__main__":
    for case in CASES:
        print(case, *(f"{name} {microseconds(kernel):.0f}" for name, kernel in kernels(*case)))
