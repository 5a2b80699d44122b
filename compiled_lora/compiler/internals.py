"""The private torch APIs that compiling and capturing need, each with its reason."""

import contextlib
import ctypes
import hashlib
import importlib
import re
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, cast
from unittest import mock

import torch
from torch import SymInt, Tensor, fx

from ..errors import UnsupportedModelError
from ..utils.imports import LazyModule
from .program import CompiledPiece

CudaAllocator: TypeAlias = "torch._C._cuda_CUDAAllocator"

_LATE_IMPORTS = (
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.runtime.triton_heuristics",
    "torch.fx._graph_pickler",
    "torch._inductor.fx_passes.fuse_attention",
    "sympy.physics.units",
    "sympy.tensor.tensor",
)


@contextlib.contextmanager
def size_one_is_not_special() -> Iterator[None]:
    """Keep tracing from assuming two tokens or more, since one graph serves every count."""
    import torch.fx.experimental._config as config

    with config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def dynamo_session(*functions: Callable[..., object], variants: int) -> Iterator[None]:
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
    except torch._dynamo.exc.Unsupported as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedModelError(
            f"the model's code cannot be traced ({cause}): use compile=False"
        ) from error
    finally:
        for function in functions:
            torch._dynamo.reset_code(function.__code__)  # type: ignore[attr-defined]


def example_size(size: int | SymInt) -> int:
    """What a traced size was in the example that it was traced from."""
    return size if isinstance(size, int) else cast(int, size.node.hint)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Trace one size as dynamic. Unlike `dynamic=True`, this fails if the size gets fixed."""
    import torch._dynamo

    torch._dynamo.mark_dynamic(tensor, dim)


class Symbols:
    """Fake tensors with symbolic sizes: what Inductor takes as the description of its inputs."""

    def __init__(self) -> None:
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._sizes = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._sizes)

    def size(self, name: str, typical: int) -> SymInt:
        """A new dynamic size, for which Inductor will tune as if it were `typical`."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(name)
        symbol = self._sizes.create_symbol(typical, source, DimDynamic.DYNAMIC)
        return cast(SymInt, self._sizes.create_symintnode(symbol, hint=typical, source=source))

    @staticmethod
    def is_fixed(size: SymInt) -> bool:
        """Whether some op has narrowed a symbolic size to one number."""
        return bool(size.node.expr.is_number)

    @contextlib.contextmanager
    def propagating(self) -> Iterator[None]:
        """Run ops on fakes. Their C++ shape functions would fix each symbolic size to a number."""
        from torch._dispatch.python import enable_python_dispatcher

        with self._mode, enable_python_dispatcher():
            yield

    def like(self, tensor: Tensor, shape: Sequence[int | SymInt] | None = None) -> Tensor:
        """A fake with a tensor's dtype, device and strides."""
        with self._mode:
            return torch.empty_strided(
                shape or tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

    def unpickle(self, data: bytes) -> object:
        """What `pickle_with_fakes` was given. Its sizes take the place of any that were made."""
        from torch.fx._graph_pickler import GraphPickler

        return GraphPickler.loads(data, self._mode)


def pickle_with_fakes(value: object) -> bytes:
    """Pickle graphs, fake tensors and symbolic sizes. The nodes lose their metadata."""
    from torch.fx._graph_pickler import GraphPickler, Options

    return GraphPickler.dumps(value, Options(None, node_metadata_key_filter=lambda _: False))


class Settings(NamedTuple):
    """What the program around us has told torch, and Inductor obeys."""

    inductor: Mapping[str, object]
    matmul_precision: str
    is_deterministic: bool

    @staticmethod
    def current() -> "Settings":
        precision = torch.backends.cuda.matmul.fp32_precision
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return Settings(_inductor_overrides(), precision, is_deterministic)

    def apply(self) -> None:
        """Make them this process's."""
        torch.use_deterministic_algorithms(self.is_deterministic)
        torch.backends.cuda.matmul.fp32_precision = self.matmul_precision
        cast(Any, torch._inductor.config).load_config(dict(self.inductor))


def prepare_inductor() -> None:
    """Do what Inductor puts off until its first compile, as far as that needs no device."""
    from torch._inductor.codecache import torch_key
    from torch._inductor.runtime.triton_compat import triton_key

    with ThreadPoolExecutor() as threads:  # each hashes a library, and is tried again if it fails
        threads.submit(torch_key)
        threads.submit(triton_key)
        for name in _LATE_IMPORTS:
            importlib.import_module(name)


def compile_piece(
    piece: fx.GraphModule, inputs: Sequence[Tensor | SymInt], settings: Mapping[str, object]
) -> bytes:
    """Run Inductor without Dynamo in front, so that calling the result evaluates no guards."""
    import torch._functorch.config
    import torch._inductor.config

    shared: Any = torch.compiler.config
    # Serialising goes through torch's graph caches. A hit there would skip our passes, with their
    # counts and dumps, so each compile gets a tag of its own.
    with (
        shared.patch(cache_key_tag=uuid.uuid4().hex, force_disable_caches=False),
        torch._inductor.config.patch(fx_graph_cache=True, force_disable_caches=False),
        torch._functorch.config.patch(enable_autograd_cache=True, bypass_autograd_cache_key=True),
        _with_light_imports(),
        warnings.catch_warnings(),
    ):
        # The float32 product that draws this advice is RoPE's, whose angles need every bit.
        warnings.filterwarnings("ignore", "TensorFloat32")
        artifact: Any = torch._inductor.standalone_compile(
            piece,
            list(inputs),
            dynamic_shapes="from_graph",
            options={"config_patches": settings},
            aot=True,
        )
    data: bytes = artifact.serialize()
    return data


@contextlib.contextmanager
def _with_light_imports() -> Iterator[None]:
    """Drop the two generated lines that import all of Inductor, and cost a warm start seconds."""
    from torch._inductor.graph import GraphLowering

    to_module = GraphLowering._compile_to_module_lines

    def lighten(graph: Any, code: Any) -> Any:
        source = code.value
        if set(re.findall(r"extern_kernels\.(\w+)", source)) <= {"mm", "bmm", "addmm"}:
            source = re.sub(
                r"(?m)^from \S+ import (extern_kernels)$", r"import torch as \1", source
            )
        if not re.search(r"\balign\(", source):
            source = re.sub(r"(?m)^from \S+ import _align as align$", "", source)
        code.value = source
        return to_module(graph, code)

    with mock.patch.object(GraphLowering, "_compile_to_module_lines", lighten):
        yield


def _inductor_overrides() -> dict[str, object]:
    """The settings of Inductor that shape its code, and that differ from their defaults."""
    import torch._inductor.config

    config = cast(Any, torch._inductor.config)
    # torch 2.16 would import all of Inductor, only to see that nobody has changed its choices.
    choices = LazyModule("torch._inductor.choices", inductor_choices_cache_key=lambda given: given)
    with choices.installed():
        settings = config.save_config_portable()
    return {
        name: value for name, value in settings.items() if value != config._config[name].default
    }


def has_cpp_compiler() -> bool:
    """Whether Inductor would find one."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def load_piece(data: bytes) -> CompiledPiece:
    """Load what `compile_piece` gave. `CompiledArtifact.load` does so only from a path."""
    import torch._inductor.config
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    # torch would import all of Inductor, only to see that nobody watches the code or its calls.
    graph = LazyModule(
        "torch._inductor.graph", GraphLowering=SimpleNamespace(save_output_code=None)
    )
    debug = LazyModule("torch._inductor.debug", RECORD_GRAPH_EXECUTION=False)
    vars(torch._inductor).setdefault("debug", debug)
    # With nothing to build, a pool of compile workers would only cost its start-up.
    with torch._inductor.config.patch(compile_threads=1), graph.installed():
        return AOTCompiledArtifact.deserialize(data)


def _library_name(argument_types: list[str], source: str) -> str:
    return hashlib.sha256(repr((argument_types, source)).encode()).hexdigest()[:32] + ".so"


@contextlib.contextmanager
def recording_libraries() -> Iterator[dict[str, bytes]]:
    """Collect the CPU kernels that Inductor builds: a serialised piece has only their source."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Libraries

    build = Libraries.load_pybinding_async
    kernels = {}

    def record(argument_types: list[str], source: str, *args: Any, **kwargs: Any) -> Any:
        kernel = build(argument_types, source, *args, **kwargs)
        kernels[_library_name(argument_types, source)] = kernel
        return kernel

    libraries: dict[str, bytes] = {}
    with mock.patch.object(Libraries, "load_pybinding_async", record):
        yield libraries
    for name, kernel in kernels.items():
        libraries[name] = Path(kernel().__self__.__file__).read_bytes()


@contextlib.contextmanager
def using_libraries(libraries: Mapping[str, bytes]) -> Iterator[None]:
    """Hand Inductor these kernels. Finding them in its own cache would need the C++ compiler."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Libraries

    def supply(argument_types: list[str], source: str, *_: Any, **__: Any) -> Any:
        name = _library_name(argument_types, source)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, name)).write_bytes(libraries[name])
            module = Libraries._load_library_inner(str(path), f"compiled_lora_{path.stem}")
        return lambda: module.kernel

    with mock.patch.object(Libraries, "load_pybinding_async", supply):
        yield


@contextlib.contextmanager
def watching_bytecode(see: Callable[[CodeType], None]) -> Iterator[None]:
    """Show `see` the code that Dynamo generates, which it gives only to a hook."""
    from torch._dynamo.convert_frame import register_bytecode_hook

    with register_bytecode_hook(lambda _, generated: see(generated)):
        yield


@contextlib.contextmanager
def watching_output_code(see: Callable[[str], None]) -> Iterator[None]:
    """Show `see` the code that Inductor generates."""
    from torch._inductor.graph import GraphLowering

    with mock.patch.object(GraphLowering, "save_output_code", staticmethod(see)):
        yield


def borrow(tensor: Tensor) -> Tensor:
    """The same memory without owning it, so that a CUDA graph's pool may reuse it for others."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(
        borrowed, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def cuda_allocator(allocate: object, free: object) -> CudaAllocator:
    """An allocator for a `torch.cuda.MemPool`, from two C function pointers.

    torch's public class takes only the names of functions in a shared library.
    """
    addresses = (ctypes.cast(cast(Any, each), ctypes.c_void_p).value for each in (allocate, free))
    allocator = cast(Any, torch._C)._cuda_customAllocator(*addresses)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))  # its blocks may outlive their pool
    return cast(CudaAllocator, allocator)
