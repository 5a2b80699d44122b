"""Every use of a private torch API, each with its reason."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx


@contextlib.contextmanager
def size_one_is_not_special() -> Iterator[None]:
    """One graph serves every token count, so tracing must not assume that there are two or more."""
    import torch.fx.experimental._config as config

    with config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def dynamo_session(*functions: Callable[..., Any], variants: int) -> Iterator[None]:
    """Let Dynamo trace up to `variants` forms of each function, and forget them afterwards.

    Its cache would otherwise keep the model alive, and count against the next engine's limit.
    """
    import torch._dynamo

    limits = {"recompile_limit": variants + 1, "accumulated_recompile_limit": variants + 256}
    try:
        with (
            torch._dynamo.config.patch({"specialize_float": True, **limits}),
            size_one_is_not_special(),
        ):
            yield
    finally:
        for function in functions:
            torch._dynamo.reset_code(function.__code__)  # type: ignore[attr-defined]


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Unlike `dynamic=True`, this leaves other sizes static, and fails if the size gets fixed."""
    import torch._dynamo

    torch._dynamo.mark_dynamic(tensor, dim)


def tensors_in(tree: object) -> list[Tensor]:
    """torch's pytree is the one that Dynamo can trace."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Symbols:
    """Fake tensors with symbolic sizes: what Inductor takes as the description of its inputs."""

    def __init__(self) -> None:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._sizes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes)

    def size(self, name: str, typical: int) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(name)
        symbol = self._sizes.create_symbol(typical, source, DimDynamic.DYNAMIC)
        return self._sizes.create_symintnode(symbol, hint=typical, source=source)

    @contextlib.contextmanager
    def propagating(self) -> Iterator[None]:
        """Run ops on fakes. Their C++ shape functions would fix each symbolic size to a number."""
        from torch._dispatch.python import enable_python_dispatcher

        with self._mode, enable_python_dispatcher():
            yield

    def like(self, tensor: Tensor, shape: Sequence[Any] | None = None) -> Tensor:
        with self._mode:
            return torch.empty_strided(
                shape or tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )


def inductor_compile(piece: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    """Inductor without Dynamo in front: no guards are evaluated when the result is called."""
    import torch._functorch.config
    import torch._inductor

    # A hit in torch's graph caches would skip our passes, and with them their counts.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return torch._inductor.standalone_compile(
            piece,
            list(inputs),
            dynamic_shapes="from_graph",
            options={"config_patches": {**settings, "fx_graph_cache": False}},
        )


def borrow(tensor: Tensor) -> Tensor:
    """The same memory without owning it, so that a CUDA graph's pool may reuse it for others."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(
        borrowed, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
