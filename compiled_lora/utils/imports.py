"""Skips slow imports and searches that we never use, and explains a missing optional one."""

import contextlib
import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from unittest import mock

from ..errors import ConfigError
from .gc_control import gc_paused_for_startup

# transformers imports these if they are installed, for assisted generation and for vision losses.
_UNUSED = {"sklearn.metrics": "roc_curve", "scipy.optimize": "linear_sum_assignment"}


class LazyModule(ModuleType):
    """Stands in for a module with a few of its attributes. Asking for any other imports it."""

    def __init__(self, name: str, **attributes: object) -> None:
        super().__init__(name)
        vars(self).update(attributes)

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._uninstall()
        return getattr(importlib.import_module(self.__name__), attribute)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Answer imports of the module in the block, unless it has been imported already."""
        sys.modules.setdefault(self.__name__, self)
        try:
            yield
        finally:
            self._uninstall()

    def _uninstall(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


class _LazyDistributions(Mapping[str, list[str]]):
    """Stands in for `packages_distributions()`, which looks at every file that is installed.

    transformers calls that as it is imported, only to find the versions of a few packages.
    """

    def __init__(self) -> None:
        self._find_all = functools.cache(importlib.metadata.packages_distributions)
        self._is_installed = False

    def __getitem__(self, package: str) -> list[str]:
        if self._is_installed and any(importlib.metadata.distributions(name=package)):
            return [package]
        return self._find_all()[package]

    def __iter__(self) -> Iterator[str]:
        return iter(self._find_all())

    def __len__(self) -> int:
        return len(self._find_all())

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Be the function's result in the block, where a package's namesake is answer enough."""
        self._is_installed = True
        try:
            with mock.patch.object(importlib.metadata, "packages_distributions", return_value=self):
                yield
        finally:
            self._is_installed = False


@contextlib.contextmanager
def fast_imports() -> Iterator[None]:
    """Import torch and transformers in this block, which spares them seconds of needless work."""
    with gc_paused_for_startup(), _LazyDistributions().installed(), contextlib.ExitStack() as stack:
        for module, function in _UNUSED.items():
            lazy = LazyModule(module, **{function: _imported_on_first_call(module, function)})
            stack.enter_context(lazy.installed())
        yield


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into a message that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(missing_extra(str(error.name), extra)) from None


def missing_extra(module: str, extra: str) -> str:
    """Says how to get an optional module. pip adds an extra to whichever copy is installed."""
    return f"{module} is missing: run `pip install 'compiled-lora[{extra}]'`"


def _imported_on_first_call(module: str, function: str) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        return getattr(importlib.import_module(module), function)(*args, **kwargs)

    return call
