"""Sees compiles and captures where torch and Triton make them. `CompileStats` counts start-up's."""

import contextlib
from unittest import mock

import torch

from compiled_lora.compiler import internals


@contextlib.contextmanager
def watching_builds():
    """Yields a list that gains an entry for each trace, compile, kernel build and capture."""
    builds = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.watching_bytecode(lambda _: builds.append("trace")))
        stack.enter_context(internals.watching_output_code(lambda _: builds.append("compile")))
        if torch.cuda.is_available():
            from triton import knobs

            begin = torch.cuda.CUDAGraph.capture_begin

            def capture_begin(*arguments, **options):
                builds.append("capture")
                begin(*arguments, **options)

            stack.enter_context(
                mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", capture_begin)
            )
            stack.enter_context(knobs.runtime.scope())
            knobs.runtime.jit_cache_hook = lambda **build: builds.append(build["repr"])
        yield builds


def spying_on(kind, method):
    """Count the calls of a method, which goes on working."""
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))
