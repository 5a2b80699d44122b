"""Builds every kernel setting for a GPU that is not here: `python -m ... TARGET`."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from compiled_lora.ops.kernels import attention, gpu, linear, lora, shrink, tuning
from tests.ops.cases import attention_case, linear_case

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
KERNELS = (
    shrink.shrink_kernel,
    linear.linear_kernel,
    attention.attention_kernel,
    attention.merge_kernel,
)


def pretend(name):
    """Stand in for the driver, so that launches specialise and check options as on the card."""
    target, shared_memory = TARGETS[name]
    limits = {"multiprocessor_count": 100, "max_shared_mem": shared_memory}
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: limits),
    )
    triton.runtime.driver.set_active(driver)
    card = gpu.describe.__wrapped__(SimpleNamespace(index=-1))
    gpu.describe = lambda _: card
    return card


def built():
    return [build for kernel in KERNELS for build in kernel.device_caches[0][0].values()]


def main(name):
    card = pretend(name)
    with gpu.building():
        for dtype in (torch.bfloat16, torch.float32):
            case = linear_case(32, 64, (64, 32), dtype=dtype, bias=False)
            x, weights, _, tiles, a, b, spans, scales = case.arguments
            h, ys = x.new_empty(2, 32, 48), [y.to(dtype) for y in case.expected]
            expand = lora._Expand(h, b, tiles, spans, len(scales))
            for row in tuning.table(card, dtype):
                lora._shrink(card, row.shrink, h, x, a, tiles, spans, scales)
                base = (x, weights) if row.adapted.fused else ()
                lora._linear(card, row.adapted, ys, *base, expand=expand)
            requests = [(0, 5), (3, 1)]
            attention.attend(*attention_case(requests, 4, 2, 128, dtype=dtype).arguments)
        fused = tuning.LinearConfig(fused=True, transposed=True)
        lora._linear(card, fused, ys, x, weights, expand=expand)
    for build in built():
        assert build.metadata.shared <= card.shared_memory, (build.name, build.metadata.shared)
        assert getattr(build.metadata, "launch_pdl", False) == (name == "sm_90")
    print(card.architecture, *sorted({build.name for build in built()}))


if __name__ == "__main__":
    main(sys.argv[1])
