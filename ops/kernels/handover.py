"""How a GEMM learns that its input exists, although its shrink stands between the two.

`gdc_wait` would hold it until the shrink has ended, and the two are meant to run side by side.
Without a flag, the GEMM launches only once the shrink has waited. With one, it launches at once,
and can read its weight while it waits for the flag. That cannot deadlock, since all of a kernel's
programs have started before any of its dependent's.
"""

import triton
import triton.language as tl


@triton.jit
def start_shrink(flag: tl.tensor) -> None:
    """Let the GEMM launch. The shrink's first program holds it back, until the input exists."""
    if tl.program_id(0) > 0:
        tl.extra.cuda.gdc_launch_dependents()
    elif flag is None:
        tl.extra.cuda.gdc_wait()
    else:
        # The GEMM before has finished with the flag, or it would not have let us launch.
        tl.atomic_xchg(flag, 0)
        tl.debug_barrier()
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        tl.atomic_xchg(flag, 1, sem="relaxed")


@triton.jit
def wait_for_input(flag: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """For a GEMM that launches at once. It has no flag if it has no shrink."""
    if DEPENDENT:
        if flag is None:
            tl.extra.cuda.gdc_wait()
        else:
            while tl.atomic_add(flag, 0, sem="acquire") == 0:
                pass
