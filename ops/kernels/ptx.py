"""Inline PTX that widens 4-bit codes, two 16-bit numbers to a register.

A register of codes holds two of `pack_codes`' words.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language import target_info


@triton.constexpr_function
def can_widen_to(dtype: tl.dtype) -> bool:
    """Whether this build may use what follows. The interpreter and AMD take portable code."""
    is_nvidia = not triton.knobs.runtime.interpret and target_info.is_cuda()
    return bool(is_nvidia and dtype.primitive_bitwidth == 16)


@triton.constexpr_function
def bias(dtype: tl.dtype) -> float:
    """The number whose mantissa counts in ones, so that OR-ing a code into it adds the code."""
    return 128.0 if dtype == tl.bfloat16 else 1024.0


@triton.constexpr_function
def fma(dtype: tl.dtype) -> str:
    """$0 = $1 * $2 + $3. sm_80 has no other arithmetic on bfloat16."""
    return f"fma.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'} $0, $1, $2, $3;"


@functools.cache
def widen_nibbles(table: tuple[float, ...], dtype: torch.dtype) -> str:
    """From the codes in $4, each nibble's two levels in $0 to $3. Integers get their `bias`."""
    biases = [bias(tl.bfloat16 if dtype == torch.bfloat16 else tl.float16)] * 2
    numbers = torch.tensor(table or biases, dtype=dtype, device="cpu")
    little_endian = bytes(numbers.view(torch.uint8).tolist())

    def word(four_bytes: bytes) -> str:
        return hex(int.from_bytes(four_bytes, "little"))

    lines = [".reg .b32 codes, t, index, half, pair, choice, lower, upper, low, high;"]
    lines += ["mov.b32 codes, $4;"]  # an output may be given the input's register
    if not table:
        for nibble in range(4):
            lines += [
                f"shr.b32 t, codes, {4 * nibble};",
                f"lop3.b32 ${nibble}, t, 0x000f000f, {word(little_endian)}, 0xea;",  # (a & b) | c
            ]
        return "{" + " ".join(lines) + "}"

    # `prmt` looks four nibbles up in eight bytes. So the table's lower and upper half are looked
    # up by each code's low three bits, and a third `prmt` chooses between them by its top bit.
    lines += [
        "and.b32 index, codes, 0x77777777;",
        "shr.b32 t, codes, 1;",
        "lop3.b32 half, t, 0x44444444, 0x32321010, 0xea;",
    ]
    for first_nibble, both_words in ((0, "0x20"), (2, "0x31")):
        lines += [
            f"prmt.b32 pair, index, 0, {both_words};",
            f"prmt.b32 choice, half, 0, {both_words};",
        ]
        for name, entries in (("low", little_endian[0::2]), ("high", little_endian[1::2])):
            lines += [
                f"prmt.b32 lower, {word(entries[:4])}, {word(entries[4:8])}, pair;",
                f"prmt.b32 upper, {word(entries[8:12])}, {word(entries[12:])}, pair;",
                f"prmt.b32 {name}, lower, upper, choice;",
            ]
        lines += [
            f"prmt.b32 ${first_nibble}, low, high, 0x6240;",
            f"prmt.b32 ${first_nibble + 1}, low, high, 0x7351;",
        ]
    return "{" + " ".join(lines) + "}"
