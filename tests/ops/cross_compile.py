"""Builds every kernel setting for a GPU that is not here: `python -m ... TARGET`."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from compiled_lora.ops.kernels import gpu, sample
from tests.ops.quantized_settings import LARGEST, launch_each_quantized_setting
from tests.ops.sample_cases import sample_case
from tests.ops.settings import launch_each_setting

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_89": (GPUTarget("cuda", 89, 32), 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
SAMPLER_TARGETS = ("sm_80", "sm_90", "gfx942")
"""Its kernels differ only by the vendor and by dependent launch."""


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
    card = gpu.Gpu.of.__wrapped__(SimpleNamespace(index=-1))
    gpu.Gpu.of = lambda _: card
    return card


def main(name):
    card = pretend(name)
    others = () if name == "sm_90" else ("nf4",)  # an H100 runs every kind
    with gpu.building() as builds:
        for dtype in (torch.bfloat16, torch.float32):
            launch_each_setting(card, dtype, "cpu")
        launch_each_quantized_setting(card, torch.bfloat16, "cpu", (*LARGEST, *others))
        launch_each_quantized_setting(card, torch.float16, "cpu", ["fp8"] if others else [])
        if name in SAMPLER_TARGETS:
            sample.sample(*sample_case(5008, dtype=torch.bfloat16).arguments())
    for build in builds:
        assert build.metadata.shared <= card.shared_memory, (build.name, build.metadata.shared)
        assert getattr(build.metadata, "launch_pdl", False) == (name in ("sm_90", "sm_100"))
    print(card.architecture, *sorted({build.name for build in builds}))


if __name__ == "__main__":
    main(sys.argv[1])
