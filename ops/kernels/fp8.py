"""Device functions that convert between floats and e4m3, which kernels load and store as bytes.

From sm_89 on, NVIDIA's GPUs convert in one instruction. Triton has no e4m3 on sm_80, gfx942's is
another type, and the interpreter's has no NaN, so those take integer arithmetic with equal results.
"""

import triton
import triton.language as tl
from triton.language import target_info


@triton.constexpr_function
def _has_e4m3() -> bool:
    return not triton.knobs.runtime.interpret and bool(target_info.cuda_capability_geq(8, 9))


@triton.jit
def widen_e4m3(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The numbers that these bytes stand for, exactly. float16 is the cheapest `dtype`."""
    if _has_e4m3():
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        numbers = widen_portably(codes).to(dtype)
    return numbers


@triton.jit
def narrow_to_e4m3(x: tl.tensor) -> tl.tensor:
    """The bytes nearest to float32 numbers. It saturates at +-448, and only NaN gives NaN."""
    if _has_e4m3():  # noqa: SIM108 (one branch does not build on other GPUs)
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = narrow_portably(x)
    return codes


@triton.jit
def widen_portably(codes: tl.tensor) -> tl.tensor:
    """`widen_e4m3` to float16, on any GPU."""
    # In a float16's places, e4m3's fields give its value over 256, subnormals included.
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    # Only NaN's bits are all ones, and so carry into the exponent's top bit.
    bits |= (bits + 0x80) & 0x4000
    return bits.to(tl.float16, bitcast=True) * 256


@triton.jit
def narrow_portably(x: tl.tensor) -> tl.tensor:
    """`narrow_to_e4m3`, on any GPU. Ties go to the even neighbour."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    # Round 20 bits of the mantissa away, and lower the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Just above 2**14, float32's steps are e4m3's subnormal ones, so the sum rounds and counts.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    magnitude = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | magnitude).to(tl.uint8)
